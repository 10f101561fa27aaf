// Ping-pong: warpgroups issue their MMAs in turn, so one's softmax runs while another has the tensor cores.
// No data depends on it. Each warpgroup has a named barrier, where it meets the one before it.
#pragma once

#include "include/prelude.cuh"

namespace tw {

template <int kWarpgroups>
class Turns {
 public:
  __device__ explicit Turns(int warpgroup)
      : own_(kFirstBarrier + warpgroup), next_(kFirstBarrier + (warpgroup + 1) % kWarpgroups) {
    if (next_ == kFirstBarrier) pass();
  }

  __device__ void take() const { asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(kThreads) : "memory"); }

  __device__ void pass() const { asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(kThreads) : "memory"); }

  // Leaves no barrier half complete.
  __device__ void finish() const {
    if (own_ == kFirstBarrier) take();
  }

 private:
  // Barrier 0 is __syncthreads'.
  static constexpr int kFirstBarrier = 1, kThreads = 2 * kWarpgroupThreads;

  const int own_, next_;
};

}  // namespace tw
