// Element types. Tensor cores do the arithmetic, so these only have a size and conversions.
#pragma once

#include "include/prelude.cuh"

struct Float16 {
  uint16_t bits;

  static __device__ uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Bfloat16 {
  uint16_t bits;

  static __device__ uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};
