// The scales of an fp8 GEMM, as a consumer warp of wgmma_mainloop.cuh finds them in a stage.
#pragma once

#include "gemm/product/scales.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// A k-block with its scales, which gemm/loader/staged_scales.cuh puts there.
template <class Operands>
struct ScaledStage : Operands {
  float row_scales[Operands::kTileM];
  // A block of B has one, which comes first. Those of single columns come with the tile's last k-block.
  alignas(float2) float col_scales[Operands::kTileN];
};

class StagedScales {
 public:
  __device__ StagedScales(int first_row, bool blockwise)
      : lane_row_(first_row + warp_index() % kWarpgroupWarps * kFragmentRows + lane_index() / 4),
        blockwise_(blockwise) {}

  // Of the k-block's sums, in the two rows that a lane has of that fragment.
  template <class Stage>
  __device__ float2 of_rows(const Stage& stage, int fragment) {
    if (blockwise_ && fragment == 0) of_block_ = stage.col_scales[0];
    const float* scales = &stage.row_scales[lane_row_ + fragment * kWgmmaM];
    return {scales[0] * of_block_, scales[8] * of_block_};
  }

  // Scales for single columns do not change along K, so they are applied once, at the end.
  template <class Stage, int kFragments>
  __device__ void apply_to_columns(float (&acc)[kFragments][Stage::kTileN / 2], const Stage& last) const {
    if (blockwise_) return;
#pragma unroll
    for (int i = 0; i < Stage::kTileN / 2; i += 4) {
      const float2 scale = reinterpret_cast<const float2*>(last.col_scales)[i + lane_index() % 4];
#pragma unroll
      for (auto& fragment : acc) {
#pragma unroll
        for (int j = 0; j < 4; ++j) fragment[i + j] = __fmul_rn(fragment[i + j], j % 2 ? scale.y : scale.x);
      }
    }
  }

 private:
  const int lane_row_;
  const bool blockwise_;
  float of_block_ = 1.0f;
};

}  // namespace tw
