// The float32 scales of an fp8 matmul.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// A block scale covers this much of K, and as many columns of B.
constexpr int kScaleBlock = 128;

__device__ inline float load_scale(const uint8_t* address) {
  return *reinterpret_cast<const float*>(address);
}

}  // namespace tw
