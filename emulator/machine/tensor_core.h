#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "machine/warp.h"
#include "ptx/type.h"

namespace emulator {

// One warp's share of an MMA is 16 rows, up to 256 columns, and at most 32 bytes of K.
constexpr int kMmaRows = 16, kMaxMmaColumns = 256, kMmaDepthBytes = 32;

// A matrix of floats with any strides; `line` runs along M or N.
struct MatrixView {
  const float* data;
  int line_stride, k_stride;

  float at(int line, int k) const { return data[line * line_stride + k * k_stride]; }
  MatrixView from_line(int line) const { return {data + line * line_stride, line_stride, k_stride}; }
};

// Decodes packed elements. tf32 drops its low bits, as tensor cores do.
void widen(const FloatFormat& format, std::span<const uint8_t> packed, float* values);

// Storage for a decoded operand of `kLines` rows or columns.
template <int kLines>
using MatrixBuffer = std::array<float, kLines * kMmaDepthBytes>;

// The fragments of A (16 rows) or B (8 columns) that a warp holds in registers.
MatrixView gather_fragments(Warp& warp, const std::vector<Slot>& registers, int lines,
                            const FloatFormat& format, float* buffer);

struct Accumulators {
  const FloatFormat* format;  // float32, or float16 in pairs
  std::vector<Slot> registers;
};

// d = scale * a * b + c, where a null `c` is zero. Sums are float32, in the order of K.
void multiply_accumulate(Warp& warp, const Accumulators& d, MatrixView a, MatrixView b, const Accumulators* c,
                         int columns, int depth, float scale = 1);

// 16 rows of accumulators in tensor memory, where the rows of a column lie together.
struct AccumulatorCells {
  const FloatFormat* format;  // float32, or float16 in the low half of a cell
  uint32_t* first;
  uint32_t column_stride;
  uint16_t disabled_rows;
};

// d = scale * a * b + d_scale * d, where a `d_scale` of zero drops even a NaN.
void multiply_accumulate(const AccumulatorCells& d, MatrixView a, MatrixView b, int columns, int depth,
                         float scale, float d_scale);

}  // namespace emulator
