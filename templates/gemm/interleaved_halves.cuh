// A tile of weights in two halves, which are loaded apart: some gate columns, and the up columns that they
// multiply.
#pragma once

#include "gemm/epilogue/staging.cuh"

namespace tw {

// Warps see the halves interleaved, so that each staging tile of results has the same columns of both.
template <class Half_>
struct InterleavedHalves {
  using Half = Half_;
  using Element = typename Half::Element;
  static constexpr bool kKMajor = Half::kKMajor;
  static constexpr int kExtentMN = 2 * Half::kExtentMN, kExtentK = Half::kExtentK;
  static constexpr int kSwizzleBytes = Half::kSwizzleBytes;

  Half halves[2];

  static __device__ constexpr uint32_t offset(uint32_t row, uint32_t col) {
    constexpr uint32_t kRun = StagingTile::kCols / 2;
    const uint32_t n = kKMajor ? row : col, k = kKMajor ? col : row;
    return n / kRun % 2 * sizeof(Half) + Half::offset_of(n / StagingTile::kCols * kRun + n % kRun, k);
  }
};

}  // namespace tw
