// The part of a block's tile that one warp computes.
#pragma once

#include "include/prelude.cuh"

namespace tw {

template <class Stage_, int kWarpsM, int kWarpsN>
class WarpTile {
 public:
  using Stage = Stage_;
  static constexpr int kThreads = kWarpsM * kWarpsN * kWarpThreads;
  static constexpr int kRows = Stage::kTileM / kWarpsM, kCols = Stage::kTileN / kWarpsN;
  static constexpr bool kDecodes = false;

  static __device__ bool holds_result() { return true; }
  __device__ int row() const { return warp_ % kWarpsM * kRows; }
  __device__ int col() const { return warp_ / kWarpsM * kCols; }

 private:
  const uint32_t warp_ = warp_index();
};

}  // namespace tw
