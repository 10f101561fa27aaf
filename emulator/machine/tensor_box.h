#pragma once

#include <array>
#include <vector>

#include "core/tensor_map.h"
#include "machine/memory.h"

namespace emulator {

enum class Direction { kLoad, kStore, kPrefetch };

// What one bulk copy moves: rows that follow each other in shared memory, before the swizzle.
class Box {
 public:
  using Coordinates = std::array<int64_t, TensorMap::kMaxRank>;
  // The filter tap, W first; or in the wide modes the halo, and then the offset along W.
  using Offsets = std::array<uint16_t, TensorMap::kMaxRank - 2>;

  // Each checks and counts its global bytes.
  static Box tiled(Warp& warp, const TensorMap& map, const Coordinates& corner, Direction direction);
  static Box im2col(Warp& warp, const TensorMap& map, const Coordinates& base, const Offsets& offsets,
                    Direction direction);
  static Box linear(Warp& warp, uint64_t address, uint32_t bytes, Direction direction);

  uint32_t bytes() const { return rows_.size() * row_bytes_; }
  // What it takes of shared memory from `offset` on: a swizzle may put a chunk anywhere within its width.
  uint32_t span() const;
  void load(Block& block, uint32_t offset) const;
  void store(Block& block, uint32_t offset) const;

 private:
  Box() = default;
  Box(const TensorMap& map, int64_t innermost_coordinate, Direction direction);
  void add_row(Warp& warp, const TensorMap& map, const Coordinates& at, Direction direction);

  // Of each row, only `inside_bytes_` from `first_inside_` on are in the tensor; of a null row, none.
  std::vector<uint8_t*> rows_;
  uint32_t row_bytes_ = 0, first_inside_ = 0, inside_bytes_ = 0;
  uint32_t pitch_ = 0, swizzle_bytes_ = 0, atom_bytes_ = 0;
  bool nan_fill_ = false, rounds_to_tf32_ = false;
};

}  // namespace emulator
