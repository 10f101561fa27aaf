// Fills the stages of mma_sync_mainloop.cuh by cp.async. Each half of the weights has its own strides.
#pragma once

#include "gemm/loader/cp_async.cuh"

namespace tw {

template <class Args, class Stage, int kStages, int kThreads>
class GatedAsyncCopyLoader : public CpAsyncGroups<Stage, kStages> {
  using Half = typename Stage::B::Half;
  using CopyX = AsyncTileCopy<typename Stage::A, kThreads>;
  using CopyHalf = AsyncTileCopy<Half, kThreads>;

 public:
  __device__ explicit GatedAsyncCopyLoader(const Args& args) : args_(args) {}

  __device__ void begin(const Work& work) {
    x_.begin(tile_of<Stage::kTileK>(args_.loader.x, args_.m, args_.k, work.row, work));
#pragma unroll
    for (int half = 0; half < 2; ++half)
      halves_[half].begin(
          tile_of<Stage::kTileK>(args_.loader.halves[half], args_.n, args_.k, work.col, work));
  }

  // The weights go first, since they come from DRAM.
  __device__ void fetch(uint32_t stage, int part, int parts) {
    constexpr int kCopies = 2 * CopyHalf::kCopies + CopyX::kCopies;
#pragma unroll
    for (int index = 0; index < kCopies; ++index) {
      if (index * parts / kCopies != part) continue;
      if (const int half = index / CopyHalf::kCopies; half < 2) {
        copy_weights(stage + sizeof(Stage::a) + half * sizeof(Half), half, index % CopyHalf::kCopies);
      } else {
        x_.copy(stage, index - 2 * CopyHalf::kCopies);
      }
    }
  }

 private:
  // Only a tile for decode could read them just once.
  __device__ void copy_weights(uint32_t tile, int half, int index) {
    if constexpr (Stage::kTileM <= 64) {
      halves_[half].copy(tile, index, L2Policy::evict_first_if(args_.loader.weights_access.read_once));
    } else {
      halves_[half].copy(tile, index);
    }
  }

  const Args& args_;
  CopyX x_;
  CopyHalf halves_[2];
};

}  // namespace tw
