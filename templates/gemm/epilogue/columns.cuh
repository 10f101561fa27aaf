// One number for each column of a tile, such as a bias, spread over a warp's registers.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// Fetching it before a tile's main loop hides the latency, at two registers for every 64 columns. If
// kSwapped, the result's columns are the rows of the MMA's fragments.
template <int kCols, bool kSwapped = false>
class Columns {
 public:
  // Nothing waits for the loads until their bits are used.
  template <class BitsAt>
  __device__ void fetch(BitsAt bits_at) {
    const int own = kSwapped ? lane_index() / 8 * 16 + lane_index() % 8 : lane_index() * 2;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) bits_[i] = bits_at(i / 2 * 64 + own + i % 2 * (kSwapped ? 8 : 1));
  }

  template <class ToFloat>
  __device__ void convert(ToFloat to_float) {
#pragma unroll
    for (uint32_t& bits : bits_) bits = __float_as_uint(to_float(bits));
  }

  // Of the eight columns from `col` on, or sixteen if kSwapped, the two that MMA gives this lane.
  __device__ float2 pair_from(uint32_t col) const {
    uint32_t first = bits_[0], second = bits_[1];
#pragma unroll
    for (int i = 2; i < kHeld; i += 2) {
      first = col / 64 == i / 2 ? bits_[i] : first;
      second = col / 64 == i / 2 ? bits_[i + 1] : second;
    }
    const int holder = col % 64 / 2 + (kSwapped ? lane_index() / 4 : lane_index() % 4);
    return {__uint_as_float(__shfl_sync(~0u, first, holder)),
            __uint_as_float(__shfl_sync(~0u, second, holder))};
  }

 private:
  static constexpr int kHeld = (kCols + 63) / 64 * 2;

  uint32_t bits_[kHeld];
};

}  // namespace tw
