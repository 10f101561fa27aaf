// Adds a residual to an MMA's fragment, by way of shared memory.
//
// Loaded straight into the fragment's layout, each request would use half a sector of eight cache lines. So a
// warp loads whole vectors of rows, and puts them where its result is about to go. ldmatrix then undoes what
// stmatrix will do. cp.async would save registers, but makes ptxas pad every proxy fence in the kernel.
#pragma once

#include "gemm/epilogue/output.cuh"
#include "mma/mma_sync.cuh"

namespace tw {

// Each 8 values are a square of 16 x 16. `chunk_of(square)` is the address that the lane gives stmatrix for
// it.
template <bool kSwapped, class Args, int kValues, class ChunkOf>
__device__ void add_staged_residual(const Output<Args>& output, float (&values)[kValues], ChunkOf chunk_of) {
  __syncwarp();
#pragma unroll
  for (int square = 0; square < kValues / 8; ++square) {
    uint32_t pairs[4];
    ldmatrix_x4<kSwapped>(pairs, chunk_of(square));
    output.add_residual_pairs(values + 8 * square, pairs);
  }
}

}  // namespace tw
