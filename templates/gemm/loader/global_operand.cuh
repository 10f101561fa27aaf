// The part of a matmul's operand that one tile reads, for loaders that compute their own addresses.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/prelude.cuh"

namespace tw {

struct GlobalOperand {
  const uint8_t* corner;
  int64_t mn_bytes, k_bytes;  // strides
  int mn_left, k_left;        // from the corner to the matrix's edge, or to the end of the tile's k-blocks

  __device__ GlobalOperand from(int mn, int k) const {
    return {corner + mn * mn_bytes + k * k_bytes, mn_bytes, k_bytes, mn_left - mn, k_left - k};
  }
};

// `operand` is A or B as a Strided: it has `rows` of K, of which the tile's first is `first_row`.
template <int kTileK, class Strided>
__device__ GlobalOperand tile_of(const Strided& operand, int rows, int k, int first_row, const Work& work) {
  const uint8_t* matrix =
      operand.address + work.outer_batch * operand.outer_bytes + work.inner_batch * operand.inner_bytes;
  const int k_end = min(k, work.end_k_block() * kTileK);
  return GlobalOperand{matrix, operand.row_bytes, operand.col_bytes, rows, k_end}.from(
      first_row, work.first_k_block * kTileK);
}

template <int kTileK, class Args>
__device__ GlobalOperand global_a(const Args& args, const Work& work) {
  return tile_of<kTileK>(args.loader.a, args.m, args.k, work.row, work);
}

template <int kTileK, class Args>
__device__ GlobalOperand global_b(const Args& args, const Work& work) {
  return tile_of<kTileK>(args.loader.b, args.n, args.k, work.col, work);
}

}  // namespace tw
