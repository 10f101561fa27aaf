#pragma once

#include <cstdint>
#include <string>

namespace emulator {

// Swizzles move pieces of this size.
constexpr uint32_t kChunkBytes = 16;

// A swizzle acts on the absolute shared address: the number of the 128-byte row picks how its chunks swap.
// It may keep them in pairs, as atoms of 32 bytes.
constexpr uint32_t swizzle(uint32_t address, uint32_t width, uint32_t atom = kChunkBytes) {
  return width == 0 ? address : address ^ (address >> 7 & (width / atom - 1)) * atom;
}

inline std::string swizzle_name(uint32_t width, uint32_t atom = kChunkBytes) {
  if (width == 0) return "unswizzled";
  return "swizzle" + std::to_string(width) + (atom == kChunkBytes ? "" : " atom" + std::to_string(atom));
}

}  // namespace emulator
