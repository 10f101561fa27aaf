// Conversions of e4m3, which has no infinity, and a NaN where all seven low bits are set.
#pragma once

#include "include/elements.cuh"

namespace tw {

// Two codes to two float16, exactly.
__device__ inline uint32_t e4m3x2_to_f16x2(uint16_t codes) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
  // A code's exponent and fraction, moved down one bit, read as a float16 of 2^-8 times its value. Only a NaN
  // carries into the exponent's top bit when 1 is added, and that bit makes it a NaN again.
  constexpr uint32_t kSigns = 0x80008000, kTimes256 = 0x5c005c00;
  const uint32_t spread = __byte_perm(codes, 0, 0x1404), magnitudes = spread >> 1 & 0x3f803f80;
  pair = spread & kSigns | magnitudes | magnitudes + 0x00800080 & 0x40004000;
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kTimes256));
#endif
  return pair;
}

__device__ inline float widen_e4m3(uint8_t code) {
  return Float16{static_cast<uint16_t>(e4m3x2_to_f16x2(code))}.widen();
}

// Both 16-bit types hold every e4m3.
__device__ inline uint32_t widen_e4m3x2(uint16_t codes, Float16) { return e4m3x2_to_f16x2(codes); }

__device__ inline uint32_t widen_e4m3x2(uint16_t codes, Bfloat16) {
  const uint32_t pair = e4m3x2_to_f16x2(codes);
  const uint16_t low = pair, high = pair >> 16;
  return Bfloat16::pack(Float16{low}.widen(), Float16{high}.widen());
}

// To the nearest code, with ties to even. What is too large, infinity included, becomes the largest.
__device__ inline uint16_t pack_e4m3x2(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  const auto code_of = [](float value) -> uint32_t {
    if (value != value) return 0x7f;
    // Under 2^-6 the codes count steps of 2^-9, as the last bits of a float near 2^14 do.
    const float size = fminf(fabsf(value), 448.0f);
    const uint32_t bits = __float_as_uint(size), subnormal = __float_as_uint(size + 0x1p14f) & 0xf;
    const uint32_t normal = (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (127 - 7 << 3);
    return __float_as_uint(value) >> 24 & 0x80 | (size < 0x1p-6f ? subnormal : normal);
  };
  return code_of(low) | code_of(high) << 8;
#endif
}

}  // namespace tw
