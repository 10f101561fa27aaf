// Writing pieces of K or V to a paged cache. As piece.cuh, it follows the arguments.
#pragma once

#include "include/piece.cuh"

namespace tw {

// An int32 is not sign-extended, which would wait for its load. Unsigned, a negative one is too large anyway.
__device__ inline uint64_t load_index(const Indices& indices, int token) {
  const uint32_t* words = reinterpret_cast<const uint32_t*>(indices.address + token * indices.step_bytes);
  return words[0] | uint64_t{indices.is_int64 ? words[1] : 0} << 32;
}

__device__ inline float load_scale(const CacheArguments& cache, int head) {
  return cache.scale ? *reinterpret_cast<const float*>(cache.scale + head * cache.scale_bytes) : 1.0f;
}

// Where the first head of that slot lies, or null if the slot is outside the pool.
__device__ inline uint8_t* find_slot(const CacheArguments& cache, uint64_t slot) {
  if (slot >= cache.pool_slots) return nullptr;
  const auto [page, row] = cache.page_size.divide(slot);
  return cache.pool.address + page * cache.pool.outer_bytes + row * cache.pool.row_bytes;
}

template <bool kAligned = false>
__device__ void store_to_cache(const CacheArguments& cache, uint8_t* head, Span span, Piece piece,
                               PieceType type, float scale) {
  if (cache.scale || cache.pool.type != type) {
    Floats values = widen(piece, type);
    // A true quotient, not a product with the reciprocal, so that the codes are those of any other quantiser.
#pragma unroll
    for (float& value : values.at) value /= scale;
    piece = narrow(values, cache.pool.type);
    if (cache.pool.type == PieceType::kFloat8E4m3fn) {
      const auto pair = [&](int first) -> uint32_t {
        return pack_e4m3x2(values.at[first], values.at[first + 1]);
      };
      piece.words[0] = pair(0) | pair(2) << 16;
      piece.words[1] = pair(4) | pair(6) << 16;
    }
  }
  AnyPieces<kAligned>{cache.pool}.store(head, span, piece);
}

}  // namespace tw
