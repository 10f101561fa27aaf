// For a ping-pong consumer, which has both wgmma of a tile of 128 rows. It leaves out the second if all its
// rows lie past the expert's last.
#pragma once

#include "gemm/wgmma_mainloop.cuh"

namespace tw {

// Each case has a loop of its own, so that of a whole tile is no longer than the dense one.
template <class Args, class Mma>
class SkippingProduct {
  using Fragment = typename Mma::Fragment;

 public:
  __device__ explicit SkippingProduct(const Args& args) : product_(args) {}

  template <class Stage, class Pipeline, class Callback>
  __device__ void compute(Fragment (&acc)[2], const Stage* stages, Pipeline& pipeline,
                          typename Pipeline::State& state, const Work& work, int first_row,
                          Callback all_issued) const {
    if (work.spare_rows < kWgmmaM)
      return product_.compute(acc, stages, pipeline, state, work, first_row, all_issued);

    product_.compute(reinterpret_cast<Fragment(&)[1]>(acc), stages, pipeline, state, work, first_row,
                     all_issued);
    // None of these is stored. But left unset, they would hold their registers through the epilogue before.
#pragma unroll
    for (float& value : acc[1]) value = 0.0f;
  }

 private:
  PipelinedProduct<Args, Mma> product_;
};

}  // namespace tw
