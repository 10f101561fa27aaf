// Split-K through global memory, for when the tiles alone would leave SMs idle.
#pragma once

#include "gemm/scheduler/raster.cuh"

namespace tw {

// The splits take the place of the outer batch axis. The operands repeat along it, and the result is a
// workspace with a matrix for each split, which split_k_reduce.cu.j2 adds up. If K is not split,
// k_blocks_per_split is 0.
template <class Args, class Stage>
class SplitKScheduler {
 public:
  __device__ explicit SplitKScheduler(const Args& args) : args_(args.scheduler), tiles_(args) {}

  __device__ bool next(Work& work) {
    if (!tiles_.next(work)) return false;
    if (args_.k_blocks_per_split != 0) {
      work.first_k_block = work.outer_batch * args_.k_blocks_per_split;
      work.k_blocks = min(args_.k_blocks_per_split, args_.k_blocks - work.first_k_block);
    }
    return true;
  }

 private:
  const decltype(Args::scheduler)& args_;
  RasterScheduler<Args, Stage, ClusterShape<1, 1>> tiles_;
};

}  // namespace tw
