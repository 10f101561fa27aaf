// Single elements in global memory, of a type that is chosen at run time. The template renders FloatType
// with declare.enums before it includes this.
#pragma once

#include "include/elements.cuh"

namespace tw {

__device__ inline float load_float(const uint8_t* address, FloatType type) {
  if (type == FloatType::kFloat32) return *reinterpret_cast<const float*>(address);
  const uint16_t bits = *reinterpret_cast<const uint16_t*>(address);
  return type == FloatType::kFloat16 ? Float16{bits}.widen() : Bfloat16{bits}.widen();
}

// Widening is a separate call, since it waits for the load.
__device__ inline uint32_t load_float_bits(const uint8_t* address, FloatType type) {
  return type == FloatType::kFloat32 ? *reinterpret_cast<const uint32_t*>(address)
                                     : *reinterpret_cast<const uint16_t*>(address);
}

__device__ inline float widen_float_bits(uint32_t bits, FloatType type) {
  const uint16_t low = bits;
  return type == FloatType::kFloat32   ? __uint_as_float(bits)
         : type == FloatType::kFloat16 ? Float16{low}.widen()
                                       : Bfloat16{low}.widen();
}

__device__ inline void store_float(uint8_t* address, FloatType type, float value) {
  if (type == FloatType::kFloat32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<uint16_t*>(address) =
        type == FloatType::kFloat16 ? Float16::pack(value, 0.0f) : Bfloat16::pack(value, 0.0f);
  }
}

}  // namespace tw
