// Rasterisation: the order in which persistent blocks take tiles, chosen to keep each wave's operands in L2.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/cluster.cuh"

namespace tw {

// A cluster tile is the group of tiles that one cluster computes, one to a block. Clusters take them in turn.
// They are numbered down the columns of a band of rows, band after band, so those that run at the same time
// form a near-square and share its rows of A and columns of B. A cluster tile may hang over the matrix's
// edge. Its blocks beyond the edge still run, since they load for their peers.
template <class Args, class Stage, class Cluster>
class RasterScheduler {
 public:
  __device__ explicit RasterScheduler(const Args& args) : args_(args.scheduler) {}

  __device__ bool next(Work& work) {
    if (cluster_tile_ >= args_.tiles) return false;
    const auto [matrix, in_matrix] = args_.tiles_per_matrix.divide(cluster_tile_);
    const auto [band, in_band] = args_.tiles_per_band.divide(in_matrix);
    const auto [col, row] =
        (band < args_.full_bands ? args_.band_rows : args_.last_band_rows).divide(in_band);
    const auto [outer_batch, inner_batch] = args_.inner_batches.divide(matrix);

    work.row = ((band * args_.band_rows.value + row) * Cluster::kRows + Cluster::row()) * Stage::kTileM;
    work.col = (col * Cluster::kCols + Cluster::col()) * Stage::kTileN;
    work.inner_batch = inner_batch;
    work.outer_batch = outer_batch;
    work.first_k_block = 0;
    work.k_blocks = args_.k_blocks;
    cluster_tile_ += gridDim.x / Cluster::kSize;
    return true;
  }

 private:
  const decltype(Args::scheduler)& args_;
  uint32_t cluster_tile_ = blockIdx.x / Cluster::kSize;
};

}  // namespace tw
