// Where the halves of an expert's tile of weights lie: they are neighbours, or for SwiGLU some gate columns
// and the up columns that they multiply.
#pragma once

#include "gemm/interleaved_halves.cuh"
#include "gemm/loader/global_operand.cuh"
#include "grouped_matmul/rows.cuh"

namespace tw {

template <class Args>
__device__ GlobalOperand global_half(const Args& args, const Work& work, int half) {
  const uint8_t* expert = args.loader.weights.address + expert_of(work) * args.loader.weights.inner_bytes;
  // The gate columns end where the up columns begin.
  const int end = half == 0 ? args.n : args.loader.weight_rows;
  return GlobalOperand{expert, args.loader.weights.row_bytes, args.loader.weights.col_bytes, end, args.k}
      .from(work.col + half * args.loader.half_distance, 0);
}

}  // namespace tw
