// The mbarrier: a phase completes once its arrivals, and the bytes that it was told to expect, are in.
#pragma once

#include "include/cluster.cuh"

namespace tw {

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives at this barrier's twin in the block of that rank.
  __device__ void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank)) : "memory");
  }

  __device__ void arrive_and_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of that parity has completed.
  __device__ void wait(int parity) {
    asm volatile(
        "{\n"
        "  .reg .pred done;\n"
        "retry:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // As wait, and also makes visible what other blocks wrote with ordinary stores.
  __device__ void wait_cluster(int parity) {
    asm volatile(
        "{\n"
        "  .reg .pred done;\n"
        "retry:\n"
        "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra retry;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(this); }

 private:
  uint64_t state_;
};

// Run by the thread that initialised barriers, before the sync that hands them to TMA and to other blocks.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace tw
