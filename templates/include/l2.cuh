// What a kernel can tell L2: what to fetch early, and what to give up first.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// The eviction priority of the lines that a load touches. Weights and keys that are read only once should go
// first. Otherwise they would push out the activations, which the next kernel is about to read.
struct L2Policy {
  uint64_t bits;

  // The first constant is what `createpolicy.fractional.L2::evict_first` gives, and CUTLASS passes the same
  // two. ptxas expands that instruction into six, and leaves them inside the producer's loop.
  static __device__ L2Policy evict_first_if(bool read_once) {
    return {read_once ? 0x12F0'0000'0000'0000ul : 0x1000'0000'0000'0000ul};
  }

  static __device__ L2Policy evict_first() { return evict_first_if(true); }
};

// Starts to bring a line into L2. It returns no data, and every later write goes through L2 too. So it may
// come before pdl_wait(), even if the previous kernel is still writing that line.
__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)) : "memory");
}

// The same for a run of whole 16-byte chunks, from sm_90 on.
__device__ inline void bulk_prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(address)),
               "r"(bytes)
               : "memory");
}

}  // namespace tw
