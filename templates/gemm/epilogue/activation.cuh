// The activation functions. `Activation` is the enum in gemm/epilogues.py, which declare.enums renders.
//
// Unless consumers take turns, the tensor cores idle while these run, so every instruction counts. Each ends
// in one that cannot be fused with the caller's next, so that all epilogues round alike.
#pragma once

#include "include/approx.cuh"

namespace tw {

// x / (1 + 2^exponent).
__device__ inline float times_sigmoid(float x, float exponent) {
  return __fmul_rn(x, reciprocal_approx(1.0f + exp2_approx(exponent)));
}

__device__ inline float relu(float x) { return max_or_nan(x, 0.0f); }

__device__ inline float silu(float x) { return times_sigmoid(x, x * -kLog2E); }

// (1 + tanh u) / 2 is sigmoid 2u.
__device__ inline float gelu_tanh(float x) {
  return times_sigmoid(x, x * fmaf(x * x, -0.07135481f * kLog2E, -1.59576912f * kLog2E));
}

// With a = |x|, GELU is relu(x) - a Phi(-a). The logarithm of that tail is nearly a parabola, and this
// polynomial gives Phi to within 1.2e-7. At 14 its power of two is 0, and it must go no further.
__device__ inline float gelu(float x) {
  const float a = fminf(fabsf(x), 14.0f);
  float log2_tail = fmaf(a, 1.77552083e-5f, -6.47757901e-4f);
  log2_tail = fmaf(a, log2_tail, 7.72404345e-3f);
  log2_tail = fmaf(a, log2_tail, -5.29267378e-2f);
  log2_tail = fmaf(a, log2_tail, -0.459082723f);
  log2_tail = fmaf(a, log2_tail, -1.15111685f);
  log2_tail = fmaf(a, log2_tail, -1.0f);
  return fmaf(-a, exp2_approx(log2_tail), relu(x));
}

template <int kValues, class Function>
__device__ void transform(float (&values)[kValues], Function function) {
#pragma unroll
  for (float& value : values) value = function(value);
}

template <int kValues, class Activation>
__device__ void activate(float (&values)[kValues], Activation activation) {
  if (activation == Activation::kIdentity) return;
  if (activation == Activation::kRelu) {
    transform(values, [](float x) { return relu(x); });
  } else if (activation == Activation::kGelu) {
    transform(values, [](float x) { return gelu(x); });
  } else if (activation == Activation::kSilu) {
    transform(values, [](float x) { return silu(x); });
  } else {
    transform(values, [](float x) { return gelu_tanh(x); });
  }
}

// The end of a gated linear unit, whose gates have been activated.
template <int kValues>
__device__ void multiply_gate(float (&gates)[kValues], const float (&ups)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) gates[i] = __fmul_rn(gates[i], ups[i]);
}

}  // namespace tw
