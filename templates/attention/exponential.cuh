// Softmax works in base 2, where the exponential is one instruction and the scale folds into its argument.
#pragma once

#include "include/prelude.cuh"

namespace tw {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// A maximum starts here and not at -inf, so that subtracting it from a masked score never gives NaN.
constexpr float kLowest = -3.40282347e38f;

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

// exp2f would spend three more instructions on denormals.
__device__ inline float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Weights that are relative to 2^maximum, and add up to `sum`.
struct alignas(8) Denominator {
  float maximum, sum;

  // 0 if there are none. A true division would be a call, and a call among wgmma makes ptxas serialise them.
  __device__ float reciprocal() const { return sum == 0.0f ? 0.0f : __fdividef(1.0f, sum); }

  __device__ float natural_log() const { return (maximum + __log2f(sum)) * kLn2; }
};

}  // namespace tw
