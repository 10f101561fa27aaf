// A persistent tile order that keeps each wave's operands in L2.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/cluster.cuh"

namespace tw {

// Clusters take turns at patches of tiles, one tile to a block. Patches are numbered down the columns of a
// band of rows, band after band, so those that run together form a near-square that shares its rows of A
// and columns of B. A patch may hang over the matrix's edge: its blocks still load for their peers.
template <class Args, class Stage, class Cluster>
class BandedScheduler {
 public:
  __device__ explicit BandedScheduler(const Args& args) : args_(args) {}

  __device__ bool next(Work& work) {
    if (patch_ >= args_.patches) return false;
    const auto [matrix, in_matrix] = args_.patches_per_matrix.divide(patch_);
    const auto [band, in_band] = args_.patches_per_band.divide(in_matrix);
    const auto [col, row] =
        (band < args_.full_bands ? args_.band_rows : args_.last_band_rows).divide(in_band);
    const auto [outer_batch, inner_batch] = args_.inner_batches.divide(matrix);

    work.row = ((band * args_.band_rows.value + row) * Cluster::kRows + Cluster::row()) * Stage::kTileM;
    work.col = (col * Cluster::kCols + Cluster::col()) * Stage::kTileN;
    work.inner_batch = inner_batch;
    work.outer_batch = outer_batch;
    work.first_step = 0;
    work.steps = args_.steps;
    patch_ += gridDim.x / Cluster::kSize;
    return true;
  }

 private:
  const Args& args_;
  uint32_t patch_ = blockIdx.x / Cluster::kSize;
};

}  // namespace tw
