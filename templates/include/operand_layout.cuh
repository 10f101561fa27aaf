// Where threads find an operand's elements in a stage, when they reach them without TMA or descriptors.
#pragma once

#include "include/tile.cuh"

namespace tw {

// The widest access of one lane, and the unit that swizzles move.
constexpr int kChunkBytes = 16;

template <class Operand>
struct OperandLayout {
  static constexpr int kElementBytes = sizeof(typename Operand::Element);
  static constexpr int kChunkElements = kChunkBytes / kElementBytes;
  static constexpr int kAtomChunks = Operand::kSwizzleBytes / kChunkBytes;

  // In bytes from the tile's start. ldmatrix cannot transpose 32-bit elements, so a warp reads those as 32
  // bytes of each of four rows. That takes a swizzle of 32-byte units, and rules out TMA.
  static __device__ constexpr uint32_t stored(uint32_t row, uint32_t col) {
    const uint32_t plain = Operand::offset(row, col), line = plain / 128;
    const bool moves_pairs = kElementBytes == 4 && !Operand::kKMajor;
    return plain ^ ((moves_pairs ? 2 * line : line) % kAtomChunks * kChunkBytes);
  }

  static __device__ constexpr uint32_t at(uint32_t mn, uint32_t k) {
    return Operand::kKMajor ? stored(mn, k) : stored(k, mn);
  }

  // Moves a lane's offset by a constant one, whose column shares no bit with the lane's. The few distinct
  // XORs are computed once, outside the main loop, and the rest becomes the instruction's immediate.
  static __device__ uint32_t moved(uint32_t own, uint32_t constant) {
    constexpr uint32_t kSwizzled = Operand::kSwizzleBytes - kChunkBytes;
    return (own ^ (constant & kSwizzled)) + (constant & ~kSwizzled);
  }
};

}  // namespace tw
