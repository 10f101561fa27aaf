// Adds each k-block's scales to the stages of an fp8 GEMM on Hopper. So the consumers, whose additions keep
// the tensor cores waiting, load nothing from global memory and hold no pointers.
#pragma once

#include "gemm/product/wgmma_scales.cuh"
#include "gemm/scheduler/work.cuh"
#include "include/barrier.cuh"
#include "include/cp_async.cuh"

namespace tw {

// The producer's first warp runs OperandLoader, and its second copies the scales. It uses cp.async because
// TMA would need them contiguous along M, and quantisers write them along K.
template <class Args, class OperandLoader>
class ScaleStagingLoader : public OperandLoader {
  static constexpr int kScaleWarp = 1;
  static_assert(OperandLoader::kWarps == 1);

 public:
  using Stage = ScaledStage<typename OperandLoader::Stage>;
  static_assert(sizeof(Stage) >=
                    sizeof(typename OperandLoader::Stage) + sizeof(float) * (Stage::kTileM + kWarpThreads),
                "a tile narrower than a warp leaves the other lanes' scales in the stage's padding");
  static constexpr int kArrivals = OperandLoader::kArrivals + kWarpThreads;

  __device__ explicit ScaleStagingLoader(const Args& args) : OperandLoader(args), args_(args) {}

  static __device__ bool takes_part(int warp) {
    return warp == kScaleWarp || OperandLoader::takes_part(warp);
  }

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) const {
    if (warp_ != kScaleWarp) return OperandLoader::load(stage, full, work, k_block);
    const auto &of_a = args_.product.scale_a, &of_b = args_.product.scale_b;
    copy(stage.row_scales, of_a, work.row, args_.m, k_block);
    if (args_.product.blockwise) {
      const int block = min(work.col, args_.n - 1) / kScaleBlock;
      // Every lane copies it, which is one request all the same, and keeps the warp together.
      cp_async_word(shared_address(&stage.col_scales[lane_index()]), address(of_b, block, k_block), true);
    } else if (k_block + 1 == work.end_k_block()) {
      copy(stage.col_scales, of_b, work.col, args_.n, 0);
    }
    cp_async_arrive(full.address());
  }

 private:
  template <class Scales>
  static __device__ const uint8_t* address(const Scales& scales, int line, int k_block) {
    return scales.address + line * scales.row_bytes + k_block * scales.col_bytes;
  }

  // Rows and columns from `end` on get zeros.
  template <int kLines, class Scales>
  static __device__ void copy(float (&staged)[kLines], const Scales& scales, int first, int end,
                              int k_block) {
    const int lane = lane_index(), left = end - first - lane;
    const uint8_t* source = address(scales, first + lane, k_block);
#pragma unroll
    for (int line = 0; line < kLines; line += kWarpThreads, source += kWarpThreads * scales.row_bytes) {
      cp_async_word(shared_address(&staged[line + lane]), source, line < left);
    }
  }

  const Args& args_;
  const int warp_ = warp_index();
};

}  // namespace tw
