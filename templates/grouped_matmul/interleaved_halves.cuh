// Where the halves of an expert's tile of weights lie: they are neighbours, or for a GLU some gate columns
// and the up columns that they multiply.
#pragma once

#include "gemm/interleaved_halves.cuh"
#include "gemm/loader/global_operand.cuh"
#include "grouped_matmul/rows.cuh"

namespace tw {

// Interleaved columns cannot be copied apart. They stay as they are, so a tile then starts twice as far on.
template <class Half, class Args>
__device__ GlobalOperand global_half(const Args& args, const Work& work, int half) {
  const uint8_t* expert = args.loader.weights.address + expert_of(work) * args.loader.weights.inner_bytes;
  const int rows = half == 0 ? args.loader.half_rows.x : args.loader.half_rows.y;
  return GlobalOperand{expert + half * args.loader.weights.outer_bytes, args.loader.weights.row_bytes,
                       args.loader.weights.col_bytes, rows, args.k}
      .from(Half::kKMajor ? work.col : work.col << args.loader.interleaved, 0);
}

}  // namespace tw
