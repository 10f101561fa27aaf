// One number for each column of a tile, such as a bias, spread over a warp's registers.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// Fetching it before a tile's main loop hides the latency, at two registers for every 64 columns.
template <int kCols>
class Columns {
 public:
  // Nothing waits for the loads until their bits are used.
  template <class BitsAt>
  __device__ void fetch(BitsAt bits_at) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) bits_[i] = bits_at(i / 2 * 64 + lane_index() * 2 + i % 2);
  }

  template <class ToFloat>
  __device__ void convert(ToFloat to_float) {
#pragma unroll
    for (uint32_t& bits : bits_) bits = __float_as_uint(to_float(bits));
  }

  // Of the eight columns from `col` on, the two that MMA gives this lane. `col` must be a constant.
  __device__ float2 pair_from(int col) const {
    const int holder = col % 64 / 2 + lane_index() % 4;
    return {__uint_as_float(__shfl_sync(~0u, bits_[col / 64 * 2], holder)),
            __uint_as_float(__shfl_sync(~0u, bits_[col / 64 * 2 + 1], holder))};
  }

 private:
  static constexpr int kHeld = (kCols + 63) / 64 * 2;

  uint32_t bits_[kHeld];
};

}  // namespace tw
