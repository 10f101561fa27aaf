// A persistent tile order over groups of rows whose sizes only the device knows.
#pragma once

#include "grouped_matmul/rows.cuh"
#include "grouped_matmul/scan.cuh"
#include "include/cluster.cuh"

namespace tw {

// Tiles are numbered group after group, and blocks take turns at them. Each warp finds its own: it keeps a
// window of 32 groups, one to a lane, which only moves forwards. An empty group has no tile.
//
// The ends may be a caller's offsets, and so hold anything. Each is taken to be at least the one before it
// and at most m, so no tile leaves the arrays.
//
// A cluster of kBlocks shares one tile, and so one expert. Each block gets kBlockRows of its rows, which may
// all lie past the expert's last.
template <class Args, int kBlockRows, int kBlocks = 1>
class GroupScheduler {
 public:
  __device__ explicit GroupScheduler(const Args& args) : args_(args) {}

  // Called by whole warps.
  __device__ bool next(Work& work) {
    const uint32_t tile = turn_++ * (gridDim.x / kBlocks) + blockIdx.x / kBlocks;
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
    work.row = begin + (above + in_band % height) * kTileM + ClusterShape<kBlocks, 1>::row() * kBlockRows;
    work.col = in_band / height * args_.scheduler.tile_cols;
    work.inner_batch = from_lane(expert_, lane);
    work.outer_batch = end;
    work.first_k_block = 0;
    work.k_blocks = args_.scheduler.k_blocks;
    return true;
  }

 private:
  static constexpr int kTileM = kBlocks * kBlockRows;
  static constexpr uint32_t kBandRows = 16 / kBlocks;

  static __device__ int tiles_in(uint32_t rows) { return (rows + kTileM - 1) / kTileM; }

  // These two set the expert of this lane's group, and return the position at which it ends.
  __device__ int read_groups() {
    const int group = next_group_ + lane_index();
    const bool exists = group < args_.scheduler.groups;
    expert_ = exists && args_.scheduler.experts ? load_int(args_.scheduler.experts, group) : group;
    return exists ? load_int(args_.scheduler.ends, group * args_.scheduler.ends_stride) : 0;
  }

  // Few ids need no kernel to sort them. The first slot to name an expert gets the group of all that do.
  __device__ int group_ids() {
    expert_ = expert_of_lane(args_);
    const uint32_t alike = __match_any_sync(~0u, expert_);
    return running_sum(expert_ != kNoExpert && __ffs(alike) - 1 == lane_index() ? __popc(alike) : 0);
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
};

}  // namespace tw
