// Cluster split-K: one tile to a cluster, whose blocks split K between them. cluster_reduce.cuh adds them up.
#pragma once

#include "gemm/scheduler/work.cuh"

namespace tw {

template <class Args, class Stage>
class ClusterSplitKScheduler {
 public:
  __device__ explicit ClusterSplitKScheduler(const Args& args) : args_(args.scheduler) {}

  __device__ bool next(Work& work) {
    if (done_) return false;
    done_ = true;
    const auto [tile, split] = args_.splits.divide(blockIdx.x);
    // Neighbours differ along the shorter side, so they read the larger operand together.
    const auto [line, across] = args_.tiles_across.divide(tile);
    const auto [matrix, along] = args_.tiles_along.divide(line);
    const auto [outer_batch, inner_batch] = args_.inner_batches.divide(matrix);

    work.row = (args_.rows_across ? across : along) * Stage::kTileM;
    work.col = (args_.rows_across ? along : across) * Stage::kTileN;
    work.inner_batch = inner_batch;
    work.outer_batch = outer_batch;
    work.first_k_block = split * args_.k_blocks + min(split, args_.longer_splits);
    work.k_blocks = args_.k_blocks + (split < args_.longer_splits);
    return true;
  }

 private:
  const decltype(Args::scheduler)& args_;
  bool done_ = false;
};

}  // namespace tw
