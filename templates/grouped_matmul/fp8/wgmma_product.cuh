// As PromotedProduct, for a consumer with one wgmma of rows, whose scales are not in the stages.
#pragma once

#include "gemm/wgmma_mainloop.cuh"

namespace tw {

template <class Args, class Mma, class Scales>
class PromotedExpertProduct {
 public:
  __device__ explicit PromotedExpertProduct(const Args& args) : args_(args) {}

  template <int kValues, class Stage, class Pipeline, class Callback>
  __device__ void compute(float (&acc)[1][kValues], const Stage* stages, Pipeline& pipeline,
                          typename Pipeline::State& state, const Work& work, int first_row,
                          Callback all_issued) const {
    Scales scales(args_, work, first_row + warp_index() % kWarpgroupWarps * kFragmentRows);
#pragma unroll
    for (float& value : acc[0]) value = 0.0f;

    int left = work.k_blocks;
#pragma unroll 1
    do {
      const StageDescriptors<Stage> operands(stages, state.stage, first_row);
      pipeline.consumer_wait(state);
      typename Mma::Fragment partial;
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < Stage::kTileK; k += Mma::kK)
        Mma::issue(partial, operands.a.at(0, k), operands.b.at(0, k), k > 0);
      wgmma_commit();
      const auto products = scales.products();
      wgmma_wait<0>();
      fence_operand(partial);
      pipeline.consumer_release(state.stage);
#pragma unroll
      for (int i = 0; i < kValues; ++i) acc[0][i] = fmaf(partial[i], products.of_value(i), acc[0][i]);
      state.advance();
    } while (--left != 0);
    all_issued();
    scales.finish(acc[0], work);
  }

 private:
  const Args& args_;
};

}  // namespace tw
