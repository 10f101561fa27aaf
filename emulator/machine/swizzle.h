#pragma once

#include <cstdint>
#include <string>

namespace emulator {

// Swizzles move pieces of this size.
constexpr uint32_t kChunkBytes = 16;

// A swizzle acts on the absolute shared address: the number of the 128-byte row picks how its chunks swap.
constexpr uint32_t swizzle(uint32_t address, uint32_t width) {
  return width == 0 ? address : address ^ (address >> 7 & (width / kChunkBytes - 1)) << 4;
}

inline std::string swizzle_name(uint32_t width) {
  return width == 0 ? "unswizzled" : "swizzle" + std::to_string(width);
}

}  // namespace emulator
