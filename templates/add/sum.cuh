// The sum of two elements, or of two 16-byte vectors of them.
#pragma once

#include "include/elements.cuh"

namespace tw {

// float32 has over twice the bits of either narrow type, so rounding through it is as good as rounding once.
template <class Element>
__device__ uint32_t add_words(uint32_t a, uint32_t b) {
  if constexpr (sizeof(Element) == 4) {
    return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
  } else {
    const auto widen = [](uint32_t bits) { return Element{static_cast<uint16_t>(bits)}.widen(); };
    return Element::pack(widen(a) + widen(b), widen(a >> 16) + widen(b >> 16));
  }
}

template <class Element>
__device__ uint4 add_words(uint4 a, uint4 b) {
  return {add_words<Element>(a.x, b.x), add_words<Element>(a.y, b.y), add_words<Element>(a.z, b.z),
          add_words<Element>(a.w, b.w)};
}

}  // namespace tw
