// The part of a block's tile that one warp computes.
#pragma once

#include "include/prelude.cuh"

template <class Stage_, int kWarpsM, int kWarpsN>
class WarpTile {
 public:
  using Stage = Stage_;
  static constexpr int kThreads = kWarpsM * kWarpsN * kWarpThreads;
  static constexpr int kRows = Stage::kTileM / kWarpsM, kCols = Stage::kTileN / kWarpsN;

  static __device__ int row() { return threadIdx.x / kWarpThreads % kWarpsM * kRows; }
  static __device__ int col() { return threadIdx.x / kWarpThreads / kWarpsM * kCols; }
};
