// Running totals over the lanes of a warp.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// Each lane gets its own value combined with those of all lanes before it.
template <class Combine>
__device__ int scan_warp(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (lane_index() >= distance) value = combine(value, earlier);
  }
  return value;
}

__device__ inline int running_sum(int value) {
  return scan_warp(value, [](int a, int b) { return a + b; });
}

__device__ inline int running_max(int value) {
  return scan_warp(value, [](int a, int b) { return max(a, b); });
}

__device__ inline int from_lane(int value, int lane) { return __shfl_sync(~0u, value, lane); }

}  // namespace tw
