// What a scheduler tells the loader, the main loop and the epilogue.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// One output tile.
struct Work {
  int row, col;  // of its first element
  int inner_batch, outer_batch;
  int first_k_block, k_blocks;  // all of K unless it is split, and at least one
  // How many of the tile's last columns the MMAs leave out: a multiple of 16. Where a scheduler leaves it at
  // 0, the compiler drops all that depends on it.
  int spare_cols = 0;

  __device__ int end_k_block() const { return first_k_block + k_blocks; }
};

}  // namespace tw
