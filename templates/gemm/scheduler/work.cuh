// What a scheduler tells the loader, the main loop and the epilogue.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// One output tile.
struct Work {
  int row, col;  // of its first element
  int inner_batch, outer_batch;
  int first_k_block, k_blocks;  // all of K unless it is split, and at least one
  // Where a scheduler leaves these three as they are, the compiler drops all that depends on them.
  int spare_cols = 0;  // the tile's last columns, which the MMAs leave out
  int spare_rows = 0;  // its last rows, of which a wgmma consumer that has no others multiplies none
  int piece = -1;      // if stream-K has cut the tile: where its partial sums go in the workspace

  __device__ int end_k_block() const { return first_k_block + k_blocks; }
};

}  // namespace tw
