// A warp's buffer for 16 x 32 results, on their way from its accumulators to global memory.
#pragma once

#include "include/prelude.cuh"

namespace tw {

struct StagingTile {
  static constexpr int kRows = 16, kCols = 32, kRowBytes = kCols * sizeof(float), kBytes = kRows * kRowBytes;

  uint32_t start;

  // Free of bank conflicts for 32 bytes of four rows, be they adjacent or four apart, and for every other
  // chunk of two adjacent rows: the row's chunks are XORed with 0, 3, 4 or 7.
  __device__ uint32_t address(uint32_t row, uint32_t col) const {
    const uint32_t turn = (row ^ row / 4) % 4;
    return start + row * kRowBytes + (col * 4 ^ (2 * turn + turn % 2) * 16);
  }
};

}  // namespace tw
