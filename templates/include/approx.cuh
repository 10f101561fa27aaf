// The special function unit's instructions, bare. CUDA's functions wrap each in three or more others, for the
// sake of denormals. And a true division is a call, which makes ptxas serialise any wgmma around it.
#pragma once

#include "include/prelude.cuh"

namespace tw {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// Within 2 ulp.
__device__ inline float exp2_approx(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Within 1 ulp.
__device__ inline float reciprocal_approx(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// fmaxf would drop a NaN.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace tw
