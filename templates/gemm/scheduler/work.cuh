// What a scheduler tells the loader, the main loop and the epilogue.
#pragma once

namespace tw {

// One output tile.
struct Work {
  int row, col;  // of its first element
  int inner_batch, outer_batch;
  int first_step, steps;  // along K, in tiles; at least one
};

}  // namespace tw
