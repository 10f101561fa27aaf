// A persistent tile order over groups of rows whose sizes only the device knows.
#pragma once

#include "grouped_matmul/rows.cuh"
#include "include/cluster.cuh"
#include "include/scan.cuh"

namespace tw {

// Tiles are numbered group after group, and blocks take turns at them. Each warp finds its own: it keeps a
// window of 32 groups, one to a lane, which only moves forwards. An empty group has no tile.
//
// The ends may be a caller's offsets, and so hold anything. Each is taken to be at least the one before it
// and at most m, so no tile leaves the arrays.
//
// A tile has up to kTileRows rows, of which the MMAs take a multiple of kRowStep. Where those rows are the
// MMAs' columns, the step is smaller than the tile. An expert's rows are then shared evenly among its tiles,
// so that none is so short that it only waits for its weights.
//
// A cluster shares one tile, and so one expert. Either its kBlocks blocks each have some of the columns, or
// with kMaySplit it has any number of blocks, which each have some of K.
template <class Args, int kTileRows, int kRowStep = kTileRows, int kBlocks = 1, bool kMaySplit = false>
class GroupScheduler {
  static_assert(kBlocks == 1 || !kMaySplit);

 public:
  __device__ explicit GroupScheduler(const Args& args) : args_(args) {}

  // Called by whole warps.
  __device__ bool next(Work& work) {
    const uint32_t tile = turn_++ * in_clusters(gridDim.x) + in_clusters(blockIdx.x);
    const int cols = args_.scheduler.col_tiles.value,
              row_tile = args_.scheduler.col_tiles.divide(tile).quotient;
    uint32_t later_groups;
    while ((later_groups = __ballot_sync(~0u, row_tile < row_tiles_end_)) == 0) {
      if (next_group_ >= args_.scheduler.groups) return false;
      move_window();
    }
    const int lane = kWarpThreads - __popc(later_groups);
    const int begin = from_lane(begin_, lane), end = from_lane(end_, lane);
    const int row_tiles = tiles_in(end - begin), first = from_lane(row_tiles_end_, lane) - row_tiles;

    // Down the columns of a band, so that blocks which run together share the weights, and the rows too.
    const uint32_t above = (row_tile - first) / kBandRows * kBandRows;
    const uint32_t height = min(kBandRows, row_tiles - above), in_band = tile - (first + above) * cols;
    const int tile_rows = kRowStep == kTileRows ? kTileRows : in_steps((end - begin - 1u) / row_tiles + 1);
    work.row = begin + (above + in_band % height) * tile_rows;
    work.col = (in_band / height * kBlocks + ClusterShape<kBlocks, 1>::row()) * args_.scheduler.block_cols;
    work.inner_batch = from_lane(expert_, lane);
    work.outer_batch = end;
    // Given a second vote in a tile, ptxas would not keep the MMAs' descriptors in uniform registers.
    work.piece = from_lane(alike_, lane);
    if constexpr (kRowStep < kTileRows) work.spare_cols = kTileRows - in_steps(min(rows_of(work), tile_rows));
    // A shuffle from a constant lane tells ptxas that all lanes branch alike on it.
    work.spare_rows = from_lane(max(kTileRows - rows_of(work), 0), 0);

    const int split = kMaySplit ? own_split() : 0, longer = kMaySplit ? args_.scheduler.longer_splits : 0;
    work.first_k_block = split * args_.scheduler.k_blocks + min(split, longer);
    work.k_blocks = args_.scheduler.k_blocks + (split < longer);
    return true;
  }

 private:
  static constexpr uint32_t kBandRows = 16 / kBlocks;

  static __device__ int tiles_in(uint32_t rows) { return (rows + kTileRows - 1) / kTileRows; }
  static __device__ int in_steps(uint32_t rows) { return (rows + kRowStep - 1) / kRowStep * kRowStep; }

  __device__ uint32_t in_clusters(uint32_t blocks) const {
    return kMaySplit ? args_.scheduler.splits.divide(blocks).quotient : blocks / kBlocks;
  }

  // Where there are no clusters, neighbouring blocks stand in for one.
  __device__ int own_split() const {
#if __CUDA_ARCH__ >= 900
    return cluster_rank();
#else
    return args_.scheduler.splits.divide(blockIdx.x).remainder;
#endif
  }

  // These two set the expert of this lane's group, and return the position at which it ends.
  __device__ int read_groups() {
    const int group = next_group_ + lane_index();
    const bool exists = group < args_.scheduler.groups;
    expert_ = exists && args_.scheduler.experts ? load_int(args_.scheduler.experts, group) : group;
    return exists ? load_int(args_.scheduler.ends, group * args_.scheduler.ends_stride) : 0;
  }

  // Few ids need no kernel to sort them. The first slot to name an expert gets the group of all that do.
  __device__ int group_ids() {
    expert_ = lane_index() < args_.m ? expert_in(args_.scheduler.ids, lane_index()) : kNoExpert;
    alike_ = __match_any_sync(~0u, expert_);
    return running_sum(expert_ != kNoExpert && __ffs(alike_) - 1 == lane_index() ? __popc(alike_) : 0);
  }

  __device__ void move_window() {
    const int given_end = args_.scheduler.few_ids ? group_ids() : read_groups();
    const int window_begin = from_lane(end_, kWarpThreads - 1);
    end_ = running_max(min(max(given_end, window_begin), args_.m));
    const int end_before = __shfl_up_sync(~0u, end_, 1);
    begin_ = lane_index() == 0 ? window_begin : end_before;
    row_tiles_end_ = from_lane(row_tiles_end_, kWarpThreads - 1) + running_sum(tiles_in(end_ - begin_));
    next_group_ += kWarpThreads;
  }

  const Args& args_;
  int turn_ = 0, next_group_ = 0;
  // Of this lane's group. Its rows of tiles are counted from the first group's.
  int expert_ = 0, begin_ = 0, end_ = 0, row_tiles_end_ = 0;
  uint32_t alike_ = 0;  // with few ids, the slots that have this lane's expert
};

}  // namespace tw
