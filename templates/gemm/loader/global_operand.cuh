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

template <int kTileK, class Args>
__device__ GlobalOperand global_a(const Args& args, const Work& work) {
  const uint8_t* matrix =
      args.a + work.outer_batch * args.a_outer_bytes + work.inner_batch * args.a_inner_bytes;
  const int k_end = min(args.k, work.end_k_block() * kTileK);
  return GlobalOperand{matrix, args.a_mn_bytes, args.a_k_bytes, args.m, k_end}.from(
      work.row, work.first_k_block * kTileK);
}

template <int kTileK, class Args>
__device__ GlobalOperand global_b(const Args& args, const Work& work) {
  const uint8_t* matrix =
      args.b + work.outer_batch * args.b_outer_bytes + work.inner_batch * args.b_inner_bytes;
  const int k_end = min(args.k, work.end_k_block() * kTileK);
  return GlobalOperand{matrix, args.b_mn_bytes, args.b_k_bytes, args.n, k_end}.from(
      work.col, work.first_k_block * kTileK);
}

}  // namespace tw
