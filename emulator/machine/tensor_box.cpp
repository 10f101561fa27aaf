#include "machine/tensor_box.h"

#include <algorithm>
#include <cstring>

#include "machine/swizzle.h"
#include "ptx/message.h"

namespace emulator {
namespace {

constexpr uint16_t kNanFill = 0x7ff7;  // repeated, a NaN in every floating-point type

uint8_t* global_row(Warp& warp, uint64_t address, uint32_t bytes, bool stores) {
  return stores ? prepare_global_write(warp, address, bytes)
                : const_cast<uint8_t*>(read_global(warp, address, bytes));
}

void check_box(const TensorMap& map, const Box::Coordinates& corner, bool stores) {
  if (map.interleave_bytes != 0) {
    fail(Fault::Kind::kIllegalInstruction, "interleaved tensor maps are not emulated");
  }
  if (map.swizzle_bytes != 0 && map.box[0] * map.element_bytes != map.swizzle_bytes) {
    fail(Fault::Kind::kIllegalInstruction, "a box narrower than its swizzle is not emulated");
  }
  if (int64_t{corner[0]} * map.element_bytes % kChunkBytes != 0) {
    fail(Fault::Kind::kMisalignedAddress, "the box's innermost coordinate, ", corner[0],
         ", is not aligned to 16 bytes");
  }
  if (stores && std::ranges::min(corner) < 0) {
    fail(Fault::Kind::kIllegalInstruction, "a TMA store cannot start at a negative coordinate");
  }
}

void round_to_tf32(std::vector<uint8_t>& row) {
  for (size_t byte = 0; byte < row.size(); byte += sizeof(uint32_t)) {
    uint32_t word;
    std::memcpy(&word, &row[byte], sizeof word);
    word = kTf32.encode(as_float(word));
    std::memcpy(&row[byte], &word, sizeof word);
  }
}

}  // namespace

Box Box::tiled(Warp& warp, const TensorMap& map, const Coordinates& corner, bool stores) {
  check_box(map, corner, stores);
  Box box;
  box.row_bytes_ = map.box[0] * map.element_bytes;
  box.swizzle_bytes_ = map.swizzle_bytes;
  box.nan_fill_ = map.nan_fill;
  box.rounds_to_tf32_ = map.type == ElementType::kTf32;

  // A store clips only in whole chunks, so it overruns a row that does not end on one.
  int64_t tensor_row_bytes = (int64_t{map.last_index[0]} + 1) * map.element_bytes;
  if (stores) tensor_row_bytes = round_up(tensor_row_bytes, kChunkBytes);
  const int64_t start = int64_t{corner[0]} * map.element_bytes;
  box.first_inside_ = std::clamp<int64_t>(-start, 0, box.row_bytes_);
  box.inside_bytes_ = std::clamp<int64_t>(tensor_row_bytes - start, 0, box.row_bytes_) - box.first_inside_;

  std::array<uint32_t, TensorMap::kMaxRank> step{};
  for (int carry = 0; carry < map.rank;) {
    bool inside = box.inside_bytes_ != 0;
    uint64_t address = map.address + start + box.first_inside_;
    for (int axis = 1; axis < map.rank; ++axis) {
      const int64_t index = int64_t{corner[axis]} + step[axis];
      inside &= index >= 0 && index <= map.last_index[axis];
      address += index * map.strides[axis - 1];
    }
    box.rows_.push_back(inside ? global_row(warp, address, box.inside_bytes_, stores) : nullptr);
    if (box.bytes() > warp.grid.gpu.shared_bytes_per_block) {
      fail(Fault::Kind::kIllegalAddress, "the box is larger than shared memory");
    }
    for (carry = 1; carry < map.rank; step[carry++] = 0) {
      step[carry] += map.element_strides[carry];
      if (step[carry] < map.box[carry]) break;
    }
  }
  return box;
}

Box Box::linear(Warp& warp, uint64_t address, uint32_t bytes, bool stores) {
  require_aligned(address, kChunkBytes, "global address");
  require_aligned(bytes, kChunkBytes, "size");
  Box box;
  box.row_bytes_ = box.inside_bytes_ = bytes;
  if (bytes != 0) box.rows_.push_back(global_row(warp, address, bytes, stores));
  return box;
}

void Box::load(Block& block, uint32_t offset) const {
  std::vector<uint8_t> row(row_bytes_);
  for (const uint8_t* source : rows_) {
    if (!source || inside_bytes_ != row_bytes_) {
      for (uint32_t byte = 0; byte < row_bytes_; ++byte) row[byte] = nan_fill_ ? kNanFill >> byte % 2 * 8 : 0;
    }
    if (source) std::memcpy(&row[first_inside_], source, inside_bytes_);
    if (rounds_to_tf32_) round_to_tf32(row);
    for (uint32_t byte = 0; byte < row_bytes_; byte += kChunkBytes, offset += kChunkBytes) {
      std::memcpy(block.shared_base() + swizzle(offset, swizzle_bytes_), &row[byte], kChunkBytes);
    }
  }
}

void Box::store(Block& block, uint32_t offset) const {
  std::vector<uint8_t> row(row_bytes_);
  for (uint8_t* destination : rows_) {
    for (uint32_t byte = 0; byte < row_bytes_; byte += kChunkBytes, offset += kChunkBytes) {
      std::memcpy(&row[byte], block.shared_base() + swizzle(offset, swizzle_bytes_), kChunkBytes);
    }
    if (!destination) continue;
    claim_global(block, destination, row.data(), inside_bytes_);
    std::memcpy(destination, row.data(), inside_bytes_);
  }
  ++block.grid.events;
}

}  // namespace emulator
