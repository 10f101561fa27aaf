#include "machine/shared_matrix.h"

#include <algorithm>
#include <cstring>

namespace emulator {
namespace {

using Layout = SharedMatrix::Layout;

// An operand is tiled with atoms of 8 rows, each as wide as the swizzle, or 16 bytes without one.
uint32_t k_major_address(const Layout& layout, uint32_t line, uint32_t byte) {
  const uint32_t atom = layout.start + line / 8 * layout.stride_offset;
  if (layout.swizzle_bytes != 0) return atom + line % 8 * layout.swizzle_bytes + byte;
  return atom + line % 8 * kChunkBytes + byte / kChunkBytes * layout.leading_offset;
}

// Without a swizzle, the two offsets swap their roles. One that moves 32 bytes at a time repeats after 4
// rows.
uint32_t mn_major_address(const Layout& layout, uint32_t k, uint32_t byte) {
  const uint32_t width = layout.swizzle_bytes;
  if (width == 0) {
    return layout.start + byte / kChunkBytes * layout.stride_offset + k % 8 * kChunkBytes +
           k / 8 * layout.leading_offset;
  }
  const uint32_t rows = layout.atom_bytes == kChunkBytes ? 8 : 4;
  return layout.start + byte / width * layout.leading_offset + byte % width + k % rows * width +
         k / rows * layout.stride_offset;
}

}  // namespace

Layout Layout::of_descriptor(uint64_t bits, uint32_t swizzle_bytes, bool k_major) {
  const auto field = [&](int first_bit) -> uint32_t { return (bits >> first_bit & 0x3fff) * kChunkBytes; };
  return {field(0), field(16), field(32), swizzle_bytes, k_major};
}

SharedMatrix::SharedMatrix(Block& block, const Layout& layout, const FloatFormat& format, int first_line,
                           int lines)
    : shared_(block.shared_base()), format_(&format), lines_(lines), k_major_(layout.k_major) {
  const uint32_t element_bytes = format.bits / 8, end_line = first_line + lines;
  chunks_.resize(lines * kMmaDepthBytes / kChunkBytes);
  uint32_t* chunk = chunks_.data();
  if (k_major_) {
    for (uint32_t line = first_line; line < end_line; ++line) {
      for (uint32_t byte = 0; byte < kMmaDepthBytes; byte += kChunkBytes) {
        *chunk++ = swizzle(k_major_address(layout, line, byte), layout.swizzle_bytes);
      }
    }
  } else {
    for (uint32_t k = 0; k < kMmaDepthBytes / element_bytes; ++k) {
      for (uint32_t byte = first_line * element_bytes; byte < end_line * element_bytes; byte += kChunkBytes) {
        *chunk++ = swizzle(mn_major_address(layout, k, byte), layout.swizzle_bytes, layout.atom_bytes);
      }
    }
  }
  const auto [lowest, highest] = std::ranges::minmax(chunks_);
  block.shared_bytes(lowest, kChunkBytes);
  block.shared_bytes(highest, kChunkBytes);
}

void SharedMatrix::add_to(Footprint& footprint) const {
  for (const uint32_t chunk : chunks_) footprint.add(chunk, kChunkBytes);
}

MatrixView SharedMatrix::read(float* buffer) const {
  std::array<uint8_t, kMaxMmaColumns * kMmaDepthBytes> packed;
  for (size_t i = 0; i < chunks_.size(); ++i) {
    std::memcpy(&packed[i * kChunkBytes], shared_ + chunks_[i], kChunkBytes);
  }
  widen(*format_, std::span(packed).first(chunks_.size() * kChunkBytes), buffer);
  return k_major_ ? MatrixView{buffer, kMmaDepthBytes * 8 / format_->bits, 1} : MatrixView{buffer, 1, lines_};
}

}  // namespace emulator
