// A piece is eight neighbours in a row: what a thread of a memory-bound kernel moves at once. That is one
// 16-byte access for 16-bit elements, and two for float32.
//
// The template declares its arguments before it includes this, so PieceType and PieceRows exist.
#pragma once

#include "include/fp8.cuh"

namespace tw {

constexpr int kPieceElements = 8;

// As it would lie in memory with a stride of 1. Widening is a separate step, since it waits for the load.
struct Piece {
  uint32_t words[kPieceElements];
};

struct Floats {
  float at[kPieceElements];
};

// The part of a row from `col` to `end`, as far as a piece reaches. It may be empty.
struct Span {
  int col, end;

  __device__ int count() const { return min(end - col, kPieceElements); }
  __device__ bool exists() const { return col < end; }
};

__device__ inline Piece piece_of(uint4 vector) { return {{vector.x, vector.y, vector.z, vector.w}}; }

__device__ inline float widen_half(uint32_t word, bool is_high, Float16) {
  return Float16{static_cast<uint16_t>(is_high ? word >> 16 : word)}.widen();
}

__device__ inline float widen_half(uint32_t word, bool is_high, Bfloat16) {
  return __uint_as_float(is_high ? word & 0xffff0000 : word << 16);
}

template <class Element>
__device__ Floats widen(const Piece& piece) {
  Floats values;
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i) values.at[i] = widen_half(piece.words[i / 2], i % 2, Element{});
  return values;
}

// Of any type but fp8.
__device__ inline Floats widen(const Piece& piece, PieceType type) {
  if (type != PieceType::kFloat32)
    return type == PieceType::kFloat16 ? widen<Float16>(piece) : widen<Bfloat16>(piece);
  Floats values;
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i) values.at[i] = __uint_as_float(piece.words[i]);
  return values;
}

template <class Element>
__device__ void pack(const Floats& values, Piece& piece) {
#pragma unroll
  for (int i = 0; i < kPieceElements / 2; ++i)
    piece.words[i] = Element::pack(values.at[2 * i], values.at[2 * i + 1]);
}

// To any type but fp8.
__device__ inline Piece narrow(const Floats& values, PieceType type) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i) piece.words[i] = __float_as_uint(values.at[i]);
  if (type == PieceType::kFloat16) {
    pack<Float16>(values, piece);
  } else if (type == PieceType::kBfloat16) {
    pack<Bfloat16>(values, piece);
  }
  return piece;
}

// Pieces of any type and stride. Those that are whole and aligned still move as vectors. For the others the
// piece is a shift register, so that the loop stays rolled: registers cannot be indexed.
// kAligned says that the host has seen that there are no others.
template <bool kAligned = false>
struct AnyPieces {
  const PieceRows& rows;

  __device__ PieceType type() const { return rows.type; }

  // What lies outside the span reads as 0.
  __device__ Piece load(const uint8_t* row, Span span) const {
    const uint8_t* from = row + span.col * rows.col_bytes;
    Piece piece{};
    uint32_t (&words)[kPieceElements] = piece.words;
    if (is_vector(from, span)) {
      reinterpret_cast<uint4*>(words)[0] = reinterpret_cast<const uint4*>(from)[0];
      if (rows.bits == 32) reinterpret_cast<uint4*>(words)[1] = reinterpret_cast<const uint4*>(from)[1];
      return piece;
    }
#pragma unroll 1
    for (int left = kAligned ? -1 : span.count() - 1; left >= 0; --left) {
      const uint8_t* element = from + left * rows.col_bytes;
      const uint32_t bits = rows.bits == 32 ? *reinterpret_cast<const uint32_t*>(element)
                                            : *reinterpret_cast<const uint16_t*>(element) << 16;
#pragma unroll
      for (int i = kPieceElements - 1; i >= 0; --i) {
        words[i] = __funnelshift_lc(i ? words[i - 1] : bits, words[i], rows.bits);
      }
    }
    return piece;
  }

  __device__ void store(uint8_t* row, Span span, Piece piece) const {
    uint8_t* to = row + span.col * rows.col_bytes;
    uint32_t (&words)[kPieceElements] = piece.words;
    if (is_vector(to, span)) {
      if (rows.bits == 8) {
        *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
        return;
      }
      reinterpret_cast<uint4*>(to)[0] = {words[0], words[1], words[2], words[3]};
      if (rows.bits == 32) reinterpret_cast<uint4*>(to)[1] = {words[4], words[5], words[6], words[7]};
      return;
    }
#pragma unroll 1
    for (int left = kAligned ? 0 : span.count(); left > 0; --left, to += rows.col_bytes) {
      if (rows.bits == 8) *to = words[0];
      if (rows.bits == 16) *reinterpret_cast<uint16_t*>(to) = words[0];
      if (rows.bits == 32) *reinterpret_cast<uint32_t*>(to) = words[0];
#pragma unroll
      for (int i = 0; i < kPieceElements; ++i) {
        words[i] = __funnelshift_rc(words[i], i + 1 < kPieceElements ? words[i + 1] : 0, rows.bits);
      }
    }
  }

  __device__ bool is_vector(const uint8_t* first, Span span) const {
    const uint32_t address = reinterpret_cast<uint64_t>(first);
    return kAligned ? span.exists()
                    : span.count() == kPieceElements && rows.is_contiguous && !(address & rows.vector_mask);
  }
};

// The same where the host has seen that every piece is one aligned vector of 16-bit elements.
struct VectorPieces {
  bool is_float16;

  __device__ PieceType type() const { return is_float16 ? PieceType::kFloat16 : PieceType::kBfloat16; }

  __device__ Piece load(const uint8_t* row, Span span) const {
    return piece_of(span.exists() ? *reinterpret_cast<const uint4*>(row + 2l * span.col) : uint4{});
  }

  __device__ void store(uint8_t* row, Span span, Piece piece) const {
    const uint4 vector = {piece.words[0], piece.words[1], piece.words[2], piece.words[3]};
    if (span.exists()) *reinterpret_cast<uint4*>(row + 2l * span.col) = vector;
  }
};

// The intrinsics here and in the callers pin each rounding, so all variants of an op give the same bits.
__device__ inline float add_squares(float sum, const Floats& values) {
#pragma unroll
  for (float value : values.at) sum = __fmaf_rn(value, value, sum);
  return sum;
}

// Over each aligned run of `lanes` lanes, a power of two. The whole warp calls it.
__device__ inline float sum_lanes(float value, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

__device__ inline float inverse_rms(float squares, float inverse_count, float eps) {
  return rsqrtf(__fmaf_rn(squares, inverse_count, eps));
}

}  // namespace tw
