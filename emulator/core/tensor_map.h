#pragma once

#include <cstdint>

namespace emulator {

enum class ElementType : uint8_t { kU8, kU16, kU32, kS32, kU64, kS64, kF16, kF32, kF64, kBf16, kTf32 };

// What the emulator keeps in the 128 opaque bytes of a CUtensorMap. Axis 0 is the innermost.
struct TensorMap {
  static constexpr uint16_t kMagic = 0x7a3a;
  static constexpr int kMaxRank = 5;

  uint64_t address;
  uint64_t unused;                 // clients clear a bit in this word
  uint64_t strides[kMaxRank - 1];  // bytes, of axes 1 and up
  uint32_t last_index[kMaxRank];   // extent - 1, since an extent may be 2^32
  uint16_t box[kMaxRank];
  uint16_t magic;
  uint8_t element_strides[kMaxRank];
  uint8_t rank;
  ElementType type;
  uint8_t element_bytes;
  uint8_t swizzle_bytes;     // 0, 32, 64 or 128
  uint8_t interleave_bytes;  // 0, 16 or 32
  bool nan_fill;
};
static_assert(sizeof(TensorMap) <= 128);

}  // namespace emulator
