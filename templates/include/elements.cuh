// Element types. Tensor cores do the arithmetic, so these only have a size and conversions.
#pragma once

#include "include/prelude.cuh"

namespace tw {

struct Float16 {
  uint16_t bits;

  __device__ float widen() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  static __device__ uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Bfloat16 {
  uint16_t bits;

  __device__ float widen() const { return __uint_as_float(uint32_t{bits} << 16); }

  static __device__ uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Float32 {
  float value;
};

struct Float8E4m3fn {
  uint8_t bits;
};

}  // namespace tw
