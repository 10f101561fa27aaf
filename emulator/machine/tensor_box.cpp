#include "machine/tensor_box.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine/swizzle.h"
#include "ptx/message.h"

namespace emulator {
namespace {

constexpr uint16_t kNanFill = 0x7ff7;  // repeated, a NaN in every floating-point type

uint8_t* global_row(Warp& warp, uint64_t address, uint32_t bytes, Direction direction) {
  if (direction == Direction::kLoad) return const_cast<uint8_t*>(read_global(warp, address, bytes));
  if (direction == Direction::kStore) return prepare_global_write(warp, address, bytes);
  count_prefetch(warp, bytes);
  return warp.grid.global_bytes(address, bytes);
}

// To nearest even, with NaNs left alone, as Triton describes it for `round_f32_to_tf32`.
void round_to_tf32(std::vector<uint8_t>& row) {
  for (size_t byte = 0; byte < row.size(); byte += sizeof(uint32_t)) {
    uint32_t word;
    std::memcpy(&word, &row[byte], sizeof word);
    if (!std::isnan(as_float(word))) word = kTf32.encode(as_float(word));
    std::memcpy(&row[byte], &word, sizeof word);
  }
}

// Takes a filter's base through an im2col map's bounding box: along W, then H and D, and on to the next
// image. In the wide modes the box is one row high.
class PixelWalk {
 public:
  PixelWalk(const TensorMap& map, const Box::Coordinates& base, const Box::Offsets& offsets)
      : map_(map), base_(base), shift_(map.is_wide() ? Box::Offsets{offsets[1]} : offsets) {
    const int shift_limit = map.is_wide() ? 32 : 1 << map.corner_bits();
    for (int corner = 0; corner < map.corner_count(); ++corner) {
      const int64_t start = base[map.width_axis() + corner];
      if (start > map.last_base(corner) || (start < map.lower[corner] && !map.is_wide())) {
        fail(Fault::Kind::kIllegalInstruction, "the filter's base, ", start,
             ", is outside the bounding box, which runs from ", map.lower[corner], " to ",
             map.last_base(corner));
      }
      if (shift_[corner] >= shift_limit) {
        fail(Fault::Kind::kIllegalInstruction, "the im2col offset, ", shift_[corner], ", is not under ",
             shift_limit);
      }
    }
  }

  Box::Coordinates next() {
    Box::Coordinates pixel = base_;
    for (int corner = 0; corner < map_.corner_count(); ++corner)
      pixel[map_.width_axis() + corner] += shift_[corner];
    advance();
    return pixel;
  }

 private:
  void advance() {
    for (int corner = 0; corner < map_.corner_count(); ++corner) {
      const int axis = map_.width_axis() + corner;
      base_[axis] += map_.element_strides[axis];
      if (base_[axis] <= map_.last_base(corner)) return;
      base_[axis] = map_.lower[corner];
    }
    base_[map_.rank - 1] += map_.element_strides[map_.rank - 1];
  }

  const TensorMap& map_;
  Box::Coordinates base_;
  const Box::Offsets shift_;
};

}  // namespace

Box::Box(const TensorMap& map, int64_t innermost_coordinate, Direction direction)
    : swizzle_bytes_(map.swizzle_bytes),
      atom_bytes_(map.atom_bytes),
      nan_fill_(map.nan_fill),
      rounds_to_tf32_(map.type == ElementType::kTf32) {
  // The encoder takes such a map. Apache TVM's tests report that the copy then traps on a B200.
  if (map.interleave_bytes == 16 && map.swizzle_bytes != 0) {
    fail(Fault::Kind::kIllegalInstruction, "a copy with 16-byte interleave cannot be swizzled");
  }
  if (map.interleave_bytes != 0) {
    pitch_ = row_bytes_ = inside_bytes_ = map.interleave_bytes;
    return;
  }
  row_bytes_ = map.box[0] * map.element_bytes;
  pitch_ = std::max(row_bytes_, swizzle_bytes_);  // a narrower row still takes the swizzle's whole width

  const int64_t start = innermost_coordinate * map.element_bytes;
  if (start % kChunkBytes != 0) {
    fail(Fault::Kind::kMisalignedAddress, "the box's innermost coordinate, ", innermost_coordinate,
         ", is not aligned to 16 bytes");
  }
  // A store clips only in whole chunks, so it overruns a row that does not end on one.
  int64_t tensor_row_bytes = (int64_t{map.last_index[0]} + 1) * map.element_bytes;
  if (direction == Direction::kStore) tensor_row_bytes = round_up(tensor_row_bytes, kChunkBytes);
  first_inside_ = std::clamp<int64_t>(-start, 0, row_bytes_);
  inside_bytes_ = std::clamp<int64_t>(tensor_row_bytes - start, 0, row_bytes_) - first_inside_;
}

void Box::add_row(Warp& warp, const TensorMap& map, const Coordinates& at, Direction direction) {
  const int64_t innermost_stride = map.interleave_bytes ? map.interleave_bytes : map.element_bytes;
  uint64_t address = map.address + at[0] * innermost_stride + first_inside_;
  bool inside = inside_bytes_ != 0;
  for (int axis = map.width_axis(); axis < map.rank; ++axis) {
    inside &= at[axis] >= 0 && at[axis] <= map.last_index[axis];
    if (axis > 0) address += at[axis] * map.strides[axis - 1];
  }
  rows_.push_back(inside ? global_row(warp, address, inside_bytes_, direction) : nullptr);
  if (bytes() > warp.grid.gpu.shared_bytes_per_block) {
    fail(Fault::Kind::kIllegalAddress, "the box is larger than shared memory");
  }
}

Box Box::tiled(Warp& warp, const TensorMap& map, const Coordinates& corner, Direction direction) {
  if (direction == Direction::kStore && std::ranges::min(corner) < 0) {
    fail(Fault::Kind::kIllegalInstruction, "a TMA store cannot start at a negative coordinate");
  }
  if (map.interleave_bytes != 0 && map.box[map.rank - 2] != 1) {
    fail(Fault::Kind::kIllegalInstruction, "a box of several interleaved groups of channels is not emulated");
  }
  Box box(map, corner[0], direction);
  Coordinates at = corner;
  for (int carry = 0; carry < map.rank;) {
    box.add_row(warp, map, at, direction);
    for (carry = map.width_axis(); carry < map.rank; ++carry) {
      at[carry] += map.element_strides[carry];
      if (at[carry] - corner[carry] < map.box[carry]) break;
      at[carry] = corner[carry];
    }
  }
  return box;
}

Box Box::im2col(Warp& warp, const TensorMap& map, const Coordinates& base, const Offsets& offsets,
                Direction direction) {
  // The wide modes add a halo to each run of pixels: im2col::w has one run, and im2col::w::128 four of 32.
  const int runs = map.mode == MapMode::kWide128 ? 4 : 1, pixels = map.box[1];
  const int halo = map.is_wide() ? offsets[0] : 0, halo_limit = runs == 1 ? 512 : 32;
  if (halo >= halo_limit)
    fail(Fault::Kind::kIllegalInstruction, "the halo, ", halo, ", is not under ", halo_limit);

  PixelWalk walk(map, base, offsets);
  std::vector<Coordinates> walked(pixels + halo);
  for (Coordinates& pixel : walked) pixel = walk.next();

  Box box(map, base[0], direction);
  for (int pixel = 0; pixel < pixels; ++pixel) box.add_row(warp, map, walked[pixel], direction);
  for (int step = 0; step < halo; ++step) {
    for (int run = 1; run <= runs; ++run)
      box.add_row(warp, map, walked[run * pixels / runs + step], direction);
  }
  return box;
}

Box Box::linear(Warp& warp, uint64_t address, uint32_t bytes, Direction direction) {
  require_aligned(address, kChunkBytes, "global address");
  require_aligned(bytes, kChunkBytes, "size");
  Box box;
  box.pitch_ = box.row_bytes_ = box.inside_bytes_ = bytes;
  if (bytes != 0) box.rows_.push_back(global_row(warp, address, bytes, direction));
  return box;
}

uint32_t Box::span() const { return round_up(rows_.size() * pitch_, std::max(swizzle_bytes_, kChunkBytes)); }

void Box::load(Block& block, uint32_t offset) const {
  std::vector<uint8_t> row(row_bytes_);
  for (const uint8_t* source : rows_) {
    if (!source || inside_bytes_ != row_bytes_) {
      for (uint32_t byte = 0; byte < row_bytes_; ++byte) row[byte] = nan_fill_ ? kNanFill >> byte % 2 * 8 : 0;
    }
    if (source) std::memcpy(&row[first_inside_], source, inside_bytes_);
    if (rounds_to_tf32_) round_to_tf32(row);
    for (uint32_t byte = 0; byte < row_bytes_; byte += kChunkBytes) {
      std::memcpy(block.shared_base() + swizzle(offset + byte, swizzle_bytes_, atom_bytes_), &row[byte],
                  kChunkBytes);
    }
    offset += pitch_;
  }
}

void Box::store(Block& block, uint32_t offset) const {
  std::vector<uint8_t> row(row_bytes_);
  for (uint8_t* destination : rows_) {
    for (uint32_t byte = 0; byte < row_bytes_; byte += kChunkBytes) {
      std::memcpy(&row[byte], block.shared_base() + swizzle(offset + byte, swizzle_bytes_, atom_bytes_),
                  kChunkBytes);
    }
    offset += pitch_;
    if (!destination) continue;
    claim_global(block, destination, row.data(), inside_bytes_);
    std::memcpy(destination, row.data(), inside_bytes_);
  }
  ++block.grid.events;
}

}  // namespace emulator
