// One tile to a cluster, whose blocks split K between them.
#pragma once

#include "gemm/scheduler/work.cuh"

namespace tw {

template <class Args, class Stage>
class SplitScheduler {
 public:
  __device__ explicit SplitScheduler(const Args& args) : args_(args) {}

  __device__ bool next(Work& work) {
    if (done_) return false;
    done_ = true;
    const auto [tile, split] = args_.splits.divide(blockIdx.x);
    // Neighbours differ along the shorter side, so they read the larger operand together.
    const auto [strip, across] = args_.tiles_across.divide(tile);
    const auto [matrix, along] = args_.tiles_along.divide(strip);
    const auto [outer_batch, inner_batch] = args_.inner_batches.divide(matrix);

    work.row = (args_.rows_across ? across : along) * Stage::kTileM;
    work.col = (args_.rows_across ? along : across) * Stage::kTileN;
    work.inner_batch = inner_batch;
    work.outer_batch = outer_batch;
    work.first_step = split * args_.steps + min(split, args_.longer_splits);
    work.steps = args_.steps + (split < args_.longer_splits);
    return true;
  }

 private:
  const Args& args_;
  bool done_ = false;
};

}  // namespace tw
