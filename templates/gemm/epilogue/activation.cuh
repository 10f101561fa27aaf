// The activation functions. `Activation` is the enum in gemm/epilogues.py, which declare.enums renders.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// Nothing here calls the division subroutine: a call among wgmma makes ptxas serialise them.
__device__ inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

template <int kValues, class Function>
__device__ void transform(float (&values)[kValues], Function function) {
#pragma unroll
  for (float& value : values) value = function(value);
}

template <int kValues, class Activation>
__device__ void activate(float (&values)[kValues], Activation activation) {
  if (activation == Activation::kRelu) {
    // Unlike fmaxf, this keeps a NaN.
    transform(values, [](float x) { return x < 0.0f ? 0.0f : x; });
  } else if (activation == Activation::kGelu) {
    transform(values, [](float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); });
  } else if (activation != Activation::kIdentity) {
    // (1 + tanh u) / 2 is sigmoid 2u, so the tanh form of GELU differs from SiLU only by a polynomial.
    transform(values, [&](float x) {
      return x * sigmoid(activation == Activation::kSilu ? x : x * (1.59576912f + 0.07135481f * x * x));
    });
  }
}

}  // namespace tw
