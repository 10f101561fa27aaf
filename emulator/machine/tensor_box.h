#pragma once

#include <array>
#include <vector>

#include "core/tensor_map.h"
#include "machine/memory.h"

namespace emulator {

// What one bulk copy moves: rows that lie back to back in shared memory, before the swizzle.
class Box {
 public:
  using Coordinates = std::array<int32_t, TensorMap::kMaxRank>;

  // Each checks and counts its global bytes. `stores`: global memory is the destination.
  static Box tiled(Warp& warp, const TensorMap& map, const Coordinates& corner, bool stores);
  static Box linear(Warp& warp, uint64_t address, uint32_t bytes, bool stores);

  uint32_t bytes() const { return rows_.size() * row_bytes_; }
  // A swizzle keeps chunks within their row, so a box fills exactly `bytes()` from `offset` on.
  void load(Block& block, uint32_t offset) const;
  void store(Block& block, uint32_t offset) const;

 private:
  // Of each row, only `inside_bytes_` from `first_inside_` on are in the tensor; of a null row, none.
  std::vector<uint8_t*> rows_;
  uint32_t row_bytes_ = 0, first_inside_ = 0, inside_bytes_ = 0;
  uint32_t swizzle_bytes_ = 0;
  bool nan_fill_ = false, rounds_to_tf32_ = false;
};

}  // namespace emulator
