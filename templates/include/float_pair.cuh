// Blackwell's arithmetic on more than one float32 at a time, which saves issue slots.
#pragma once

#include "include/prelude.cuh"

namespace tw {

class FloatPair {
 public:
  __device__ FloatPair(float low, float high) {
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits_) : "f"(low), "f"(high));
  }

  __device__ FloatPair(float both = 0.0f) : FloatPair(both, both) {}

  __device__ float2 split() const {
    float2 halves;
    asm("mov.b64 {%0, %1}, %2;" : "=f"(halves.x), "=f"(halves.y) : "l"(bits_));
    return halves;
  }

  friend __device__ FloatPair operator+(FloatPair a, FloatPair b) {
    asm("add.rn.f32x2 %0, %0, %1;" : "+l"(a.bits_) : "l"(b.bits_));
    return a;
  }

  friend __device__ FloatPair operator-(FloatPair a, FloatPair b) {
    asm("sub.rn.f32x2 %0, %0, %1;" : "+l"(a.bits_) : "l"(b.bits_));
    return a;
  }

  friend __device__ FloatPair operator*(FloatPair a, FloatPair b) {
    asm("mul.rn.f32x2 %0, %0, %1;" : "+l"(a.bits_) : "l"(b.bits_));
    return a;
  }

  friend __device__ FloatPair multiply_add(FloatPair a, FloatPair b, FloatPair c) {
    asm("fma.rn.f32x2 %0, %0, %1, %2;" : "+l"(a.bits_) : "l"(b.bits_), "l"(c.bits_));
    return a;
  }

 private:
  uint64_t bits_;
};

template <int kValues>
__device__ void scale_by_pairs(float (&values)[kValues], float factor) {
#pragma unroll
  for (int i = 0; i < kValues; i += 2) {
    const float2 scaled = (FloatPair(values[i], values[i + 1]) * factor).split();
    values[i] = scaled.x;
    values[i + 1] = scaled.y;
  }
}

// Adds two values, each times its scale, to their totals in one packed FFMA2.
__device__ inline void add_scaled_pair(float* totals, const float* values, FloatPair scales) {
  const float2 sums = multiply_add({values[0], values[1]}, scales, {totals[0], totals[1]}).split();
  totals[0] = sums.x;
  totals[1] = sums.y;
}

__device__ inline float max3(float a, float b, float c) {
  asm("max.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

}  // namespace tw
