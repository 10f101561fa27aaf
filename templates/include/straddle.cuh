// 16 bytes that start anywhere, as the two aligned vectors that hold them.
#pragma once

#include "include/prelude.cuh"

namespace tw {

struct Straddle {
  uint4 low, high;
  uint32_t start;  // in bytes, under 16

  // Registers cannot be indexed, so the words move down by two and by one, and then the bytes within them.
  __device__ uint4 realigned() const {
    uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = start & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = start & 4 ? words[i + 1] : words[i];
    const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * start); };
    return {word(0), word(1), word(2), word(3)};
  }
};

}  // namespace tw
