// Tiles in shared memory, laid out as TMA writes them and tensor cores read them.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// A row-major tile, cut into swizzle atoms: columns of the tile that are as wide as its swizzle. Within an
// atom the 16-byte chunks of a row are permuted by the row's number, so that the same chunk of eight rows
// covers all 32 banks.
template <class Element_, int kRows_, int kCols_, int kSwizzleBytes_>
struct alignas(8 * kSwizzleBytes_) SharedTile {
  using Element = Element_;
  static constexpr int kRows = kRows_, kCols = kCols_, kSwizzleBytes = kSwizzleBytes_;
  static constexpr int kAtomCols = kSwizzleBytes / sizeof(Element);
  static constexpr int kAtoms = kCols / kAtomCols;
  static constexpr int kAtomBytes = kRows * kSwizzleBytes;

  Element atoms[kAtoms][kRows][kAtomCols];

  // In bytes, before the swizzle: TMA and matrix descriptors apply it themselves.
  static __device__ constexpr uint32_t offset(uint32_t row, uint32_t col) {
    return col / kAtomCols * kAtomBytes + row * kSwizzleBytes + col % kAtomCols * sizeof(Element);
  }

  // Where the element really is.
  __device__ uint32_t address(uint32_t row, uint32_t col) const {
    const uint32_t plain = offset(row, col);
    return shared_address(this) + (plain ^ (plain / 128 % (kSwizzleBytes / 16) * 16));
  }
};

// Which axis of a matmul operand is contiguous: K, or the other one (M for A, N for B).
enum class Major { kK, kMN };

template <class Tile_, Major kMajor_>
struct OperandTile : Tile_ {
  using Tile = Tile_;
  static constexpr bool kKMajor = kMajor_ == Major::kK;
  static constexpr int kExtentMN = kKMajor ? Tile::kRows : Tile::kCols;
  static constexpr int kExtentK = kKMajor ? Tile::kCols : Tile::kRows;

  static __device__ constexpr uint32_t offset_of(uint32_t mn, uint32_t k) {
    return kKMajor ? Tile::offset(mn, k) : Tile::offset(k, mn);
  }
};

// One k-block of a matmul: the tiles of A and B for kTileK of K.
template <class A_, class B_>
struct MatmulStage {
  using A = A_;
  using B = B_;
  static constexpr int kTileM = A::kExtentMN, kTileN = B::kExtentMN, kTileK = A::kExtentK;

  A a;
  B b;
};

}  // namespace tw
