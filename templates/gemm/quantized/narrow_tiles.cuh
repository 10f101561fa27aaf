// Tiles that leave out their last warp's columns. Where whole ones cannot be spread evenly, these may be.
#pragma once

#include "gemm/quantized/stage.cuh"
#include "gemm/scheduler/cluster_split_k.cuh"

namespace tw {

template <class Args>
class NarrowTileScheduler {
 public:
  __device__ explicit NarrowTileScheduler(const Args& args)
      : whole_(args), spare_cols_(args.product.spare_cols) {}

  __device__ bool next(Work& work) {
    if (!whole_.next(work)) return false;
    work.col -= work.col / QuantizedStage::kTileN * spare_cols_;
    work.spare_cols = spare_cols_;
    return true;
  }

 private:
  ClusterSplitKScheduler<Args, QuantizedStage> whole_;
  const int spare_cols_;
};

}  // namespace tw
