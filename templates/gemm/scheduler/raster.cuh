// Rasterisation: the order in which persistent blocks take tiles, chosen to keep each wave's operands in L2.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/cluster.cuh"

namespace tw {

// Counted in cluster tiles.
struct RasterPosition {
  int row, col, inner_batch, outer_batch;
};

// A cluster tile is the group of tiles that one cluster computes, one to a block. They are numbered down the
// columns of a band of rows, band after band, so those that run at the same time form a near-square and share
// its rows of A and columns of B.
template <class Order>
__device__ RasterPosition raster_position(const Order& order, uint32_t cluster_tile) {
  const auto [matrix, in_matrix] = order.tiles_per_matrix.divide(cluster_tile);
  const auto [band, in_band] = order.tiles_per_band.divide(in_matrix);
  const auto [col, row] = (band < order.full_bands ? order.band_rows : order.last_band_rows).divide(in_band);
  const auto [outer_batch, inner_batch] = order.inner_batches.divide(matrix);
  return {static_cast<int>(band * order.band_rows.value + row), col, inner_batch, outer_batch};
}

// Clusters take the cluster tiles in turn. One may hang over the matrix's edge. Its blocks beyond the edge
// still run, since they load for their peers.
template <class Args, class Stage, class Cluster>
class RasterScheduler {
 public:
  __device__ explicit RasterScheduler(const Args& args) : args_(args.scheduler) {}

  __device__ bool next(Work& work) {
    if (cluster_tile_ >= args_.tiles) return false;
    const RasterPosition at = raster_position(args_, cluster_tile_);
    work.row = (at.row * Cluster::kRows + Cluster::row()) * Stage::kTileM;
    work.col = (at.col * Cluster::kCols + Cluster::col()) * Stage::kTileN;
    work.inner_batch = at.inner_batch;
    work.outer_batch = at.outer_batch;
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
