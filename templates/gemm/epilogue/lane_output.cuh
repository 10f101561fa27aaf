// The whole epilogue, for a kernel in which a lane adds up a few values of the result by itself.
#pragma once

#include "gemm/epilogue/output.cuh"

namespace tw {

// Make it before the sums: that starts the loads of the bias and the residual, which then arrive beside them.
template <class Args, class Pattern, int kValues>
class LaneOutput {
 public:
  __device__ LaneOutput(const Args& args, const Work& work, int row, int col)
      : args_(args), output_(args), work_(work), row_(row), col_(col) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) bias_[i] = output_.bias_bits(col + Pattern::col(i));
    if (output_.has_residual()) output_.template fetch_residual<Pattern>(residual_, work, row, col);
  }

  __device__ void finish(float (&sums)[kValues]) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = __fadd_rn(sums[i], output_.widen_bias(bias_[i]));
    activate(sums, args_.epilogue.activation);
    if (output_.has_residual()) output_.apply_residual(sums, residual_);

    if constexpr (kValues == kRowVector && Pattern::col(kValues - 1) == kValues - 1) {
      output_.store_row(sums, work_, row_, col_);
    } else {
      output_.template store<Pattern>(sums, work_, row_, col_);
    }
  }

 private:
  const Args& args_;
  const Output<Args> output_;
  const Work work_;
  const int row_, col_;
  uint32_t bias_[kValues], residual_[kValues];
};

}  // namespace tw
