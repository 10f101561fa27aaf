// Loads and stores of global memory under a predicate. Given an `if`, ptxas would often branch around each
// one and its address, which takes several times the clocks.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// kBits is 16 or 32. It gives 0 unless `condition` holds.
template <int kBits>
__device__ uint32_t load_global_if(bool condition, const uint8_t* address) {
  uint32_t bits = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u%3 %0, [%1]; }"
               : "+r"(bits)
               : "l"(address), "r"(uint32_t{condition}), "n"(kBits)
               : "memory");
  return bits;
}

__device__ inline void load_global_if(bool condition, uint4& vector, const uint8_t* address) {
  vector = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
               : "l"(address), "r"(uint32_t{condition})
               : "memory");
}

// The low kBits of `bits`.
template <int kBits>
__device__ void store_global_if(bool condition, uint8_t* address, uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u%3 [%1], %0; }" ::"r"(bits), "l"(address),
               "r"(uint32_t{condition}), "n"(kBits)
               : "memory");
}

__device__ inline void store_global_if(bool condition, uint8_t* address, uint4 vector) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(vector.x),
      "r"(vector.y), "r"(vector.z), "r"(vector.w), "l"(address), "r"(uint32_t{condition})
      : "memory");
}

}  // namespace tw
