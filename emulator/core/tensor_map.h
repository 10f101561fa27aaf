#pragma once

#include <cstdint>

namespace emulator {

enum class ElementType : uint8_t { kU8, kU16, kU32, kS32, kU64, kS64, kF16, kF32, kF64, kBf16, kTf32 };

enum class MapMode : uint8_t { kTiled, kIm2col, kWide, kWide128 };

// What the emulator keeps in the 128 opaque bytes of a CUtensorMap. Axis 0 is the innermost.
// An im2col tensor's axes are C, W, H, D, N. An interleaved one's are W, H, D, groups of channels, N, and
// its axis 0 counts whole groups.
struct TensorMap {
  static constexpr uint16_t kMagic = 0x7a3a;
  static constexpr int kMaxRank = 5;

  uint64_t address;
  uint64_t unused;                                   // clients clear a bit in this word
  uint64_t strides[kMaxRank - 1];                    // bytes, of axes 1 and up
  uint32_t last_index[kMaxRank];                     // extent - 1, since an extent may be 2^32
  uint16_t box[kMaxRank];                            // of an im2col map: channels, then pixels
  int16_t lower[kMaxRank - 2], upper[kMaxRank - 2];  // of an im2col map's bounding box, W first
  uint16_t magic;
  uint8_t element_strides[kMaxRank];
  uint8_t rank;
  ElementType type;
  uint8_t element_bytes;
  uint8_t swizzle_bytes;     // 0, 32, 64 or 128
  uint8_t atom_bytes;        // the pieces that the swizzle moves: 16 or 32
  uint8_t interleave_bytes;  // 0, 16 or 32
  bool nan_fill;
  MapMode mode;

  bool is_wide() const { return mode == MapMode::kWide || mode == MapMode::kWide128; }
  int width_axis() const { return interleave_bytes ? 0 : 1; }
  int corner_count() const { return is_wide() ? 1 : rank - 2; }
  // Of each corner, which is signed, and of each offset, which is not.
  int corner_bits() const { return 16 / corner_count(); }
  // The last filter base inside the bounding box.
  int64_t last_base(int corner) const { return int64_t{last_index[width_axis() + corner]} + upper[corner]; }
};
static_assert(sizeof(TensorMap) <= 128);

}  // namespace emulator
