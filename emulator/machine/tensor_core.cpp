#include "machine/tensor_core.h"

#include <cstring>

namespace emulator {
namespace {

constexpr int kVectorLanes = 8;
using Floats [[gnu::vector_size(32)]] = float;
using Words [[gnu::vector_size(32)]] = uint32_t;
using Halves [[gnu::vector_size(16)]] = uint16_t;

// A column of 16 rows. Lane l of the warp holds rows l / 4 and l / 4 + 8.
struct Column {
  Floats upper, lower;
};

void widen_halves(bool is_bf16, std::span<const uint8_t> packed, float* values) {
  for (size_t byte = 0; byte < packed.size(); byte += sizeof(Halves), values += kVectorLanes) {
    Halves halves;
    std::memcpy(&halves, &packed[byte], sizeof halves);
    const Words codes = __builtin_convertvector(halves, Words);
    Words words = codes << 16;
    if (!is_bf16) {
      const Words magnitude = (codes & 0x7fff) << 13, exponent = codes & 0x7c00;
      const Words normal = magnitude + ((127 - 15) << 23);
      const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
      words = (words & 0x80000000) | (exponent == 0x7c00 ? magnitude | 0x7f800000
                                      : exponent == 0    ? subnormal
                                                         : normal);
    }
    std::memcpy(values, &words, sizeof words);
  }
}

std::array<float, 256> byte_table(const FloatFormat& format) {
  std::array<float, 256> table;
  for (size_t code = 0; code < table.size(); ++code) table[code] = format.decode(code);
  return table;
}

void multiply(const Column* a, MatrixView b, int columns, int depth, Column* products) {
  constexpr int kUnroll = 4;
  for (int first = 0; first < columns; first += kUnroll) {
    Column sums[kUnroll] = {};
    const float* b_row = b.data + first * b.line_stride;
    for (int k = 0; k < depth; ++k, b_row += b.k_stride) {
#pragma GCC unroll 4
      for (int column = 0; column < kUnroll; ++column) {
        sums[column].upper += a[k].upper * b_row[column * b.line_stride];
        sums[column].lower += a[k].lower * b_row[column * b.line_stride];
      }
    }
#pragma GCC unroll 4
    for (int column = 0; column < kUnroll; ++column) {
      products[first + column].upper = sums[column].upper;
      products[first + column].lower = sums[column].lower;
    }
  }
}

void multiply(MatrixView a, MatrixView b, int columns, int depth, float scale, Column* products) {
  alignas(32) std::array<Column, kMmaDepthBytes> a_columns;
  for (int k = 0; k < depth; ++k) {
    for (int row = 0; row < kVectorLanes; ++row) {
      a_columns[k].upper[row] = scale * a.at(row, k);
      a_columns[k].lower[row] = scale * a.at(row + kVectorLanes, k);
    }
  }
  multiply(a_columns.data(), b, columns, depth, products);
}

void add_columns(const AccumulatorCells& d, const Column* products, int columns, float d_scale) {
  for (int index = 0; index < columns; ++index) {
    uint32_t* const cells = d.first + index * d.column_stride;
    Floats upper = {}, lower = {};
    if (d_scale != 0) {
      std::memcpy(&upper, cells, sizeof upper);
      std::memcpy(&lower, cells + kVectorLanes, sizeof lower);
    }
    upper = products[index].upper + upper * d_scale;
    lower = products[index].lower + lower * d_scale;
    std::memcpy(cells, &upper, sizeof upper);
    std::memcpy(cells + kVectorLanes, &lower, sizeof lower);
  }
}

// Element i of lane l is in column i / 4 * 8 + l % 4 * 2 + i % 2, and in the lower rows if i / 2 is odd.
inline float product_of(const Column* products, int element, int lane) {
  const Column& column = products[element / 4 * 8 + lane % 4 * 2 + element % 2];
  const Floats& rows = element / 2 % 2 == 0 ? column.upper : column.lower;
  return rows[lane / 4];
}

void accumulate_floats(Register& d, const Register* c, const Column* products, int element) {
  const Column* const first = &products[element / 4 * 8 + element % 2];
  const auto half = element / 2 % 2 == 0 ? &Column::upper : &Column::lower;
  std::array<float, kWarpSize> sums;
  for (int row = 0; row < kVectorLanes; ++row) {
    for (int pair = 0; pair < 4; ++pair) sums[4 * row + pair] = (first[2 * pair].*half)[row];
  }
  for (int lane = 0; lane < kWarpSize; ++lane) sums[lane] += c ? as_float((*c)[lane]) : 0;
  for (int lane = 0; lane < kWarpSize; ++lane) d[lane] = std::bit_cast<uint32_t>(sums[lane]);
}

void accumulate_halves(Register& d, const Register* c, const Column* products, int element) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const uint64_t pair = c ? (*c)[lane] : 0;
    d[lane] = kF16.encode(product_of(products, element, lane) + kF16.decode(pair)) |
              kF16.encode(product_of(products, element + 1, lane) + kF16.decode(pair >> 16)) << 16;
  }
}

}  // namespace

void widen(const FloatFormat& format, std::span<const uint8_t> packed, float* values) {
  if (format.bits == 16) return widen_halves(&format == &kBf16, packed, values);
  if (format.bits == 8) {
    static const std::array<float, 256> e4m3 = byte_table(kE4m3), e5m2 = byte_table(kE5m2);
    for (const uint8_t code : packed) *values++ = (&format == &kE4m3 ? e4m3 : e5m2)[code];
    return;
  }
  for (size_t byte = 0; byte < packed.size(); byte += sizeof(uint32_t)) {
    uint32_t word;
    std::memcpy(&word, &packed[byte], sizeof word);
    *values++ = as_float(word & 0xffffe000);
  }
}

// Whatever the type, a register is an 8 x 16-byte block of which each lane holds 4 bytes. The blocks of a
// fragment go down the lines first, then along K.
MatrixView gather_fragments(Warp& warp, const std::vector<Slot>& registers, int lines,
                            const FloatFormat& format, float* buffer) {
  const int blocks_down = lines / 8, words_per_line = 4 * registers.size() / blocks_down;
  std::array<uint32_t, kMmaRows * kMmaDepthBytes / sizeof(uint32_t)> words;
  for (size_t block = 0; block < registers.size(); ++block) {
    uint32_t* corner = &words[block % blocks_down * 8 * words_per_line + block / blocks_down * 4];
    const Register& values = warp[registers[block]];
    for (int line = 0; line < 8; ++line) std::copy_n(&values[4 * line], 4, corner + line * words_per_line);
  }
  widen(format, {reinterpret_cast<const uint8_t*>(words.data()), lines * words_per_line * sizeof(uint32_t)},
        buffer);
  return {buffer, words_per_line * 32 / format.bits, 1};
}

void multiply_accumulate(Warp& warp, const Accumulators& d, MatrixView a, MatrixView b, const Accumulators* c,
                         int columns, int depth, float scale) {
  alignas(32) std::array<Column, kMaxMmaColumns> products;
  multiply(a, b, columns, depth, scale, products.data());

  for (size_t index = 0; index < d.registers.size(); ++index) {
    const Register* addend = c ? &warp[c->registers[index]] : nullptr;
    if (d.format == &kF32) {
      accumulate_floats(warp[d.registers[index]], addend, products.data(), index);
    } else {
      accumulate_halves(warp[d.registers[index]], addend, products.data(), 2 * index);
    }
  }
}

void multiply_accumulate(const AccumulatorCells& d, MatrixView a, MatrixView b, int columns, int depth,
                         float scale, float d_scale) {
  alignas(32) std::array<Column, kMaxMmaColumns> products;
  multiply(a, b, columns, depth, scale, products.data());
  if (d.format == &kF32 && d.disabled_rows == 0) return add_columns(d, products.data(), columns, d_scale);

  for (int column = 0; column < columns; ++column) {
    for (const int row : Lanes{static_cast<uint16_t>(~d.disabled_rows)}) {
      uint32_t& cell = d.first[column * d.column_stride + row];
      const Floats& rows = row < kVectorLanes ? products[column].upper : products[column].lower;
      const float addend = d_scale == 0 ? 0 : d.format->decode(cell) * d_scale;
      cell = d.format->encode(rows[row % kVectorLanes] + addend);
    }
  }
}

}  // namespace emulator
