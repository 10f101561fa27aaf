// Stream-K: whole tiles for as long as they fill every SM, and then the last wave's tiles cut along K.
//
// The kernel computes the transpose, so a tile's rows are weights and its columns are tokens. The host picks
// the tiles' width to suit the number of tokens: on tcgen05, any up to the stage's.
//
// Each tile of the last wave is cut at the same k-blocks, so that its pieces run in step with its neighbours'
// and share their operands in L2. Every cluster takes one long piece, as far as those go round. The clusters
// that are left over, the helpers, share the short end of each tile. With 5 tiles and 7 clusters:
//
//            k-blocks ->                               A piece's partial sums go to the workspace, and
//   tile 0   [ cluster 0             | cluster 5 ]     stream_k_fixup.cu.j2 adds them up in the order of K.
//   tile 1   [ cluster 1             | cluster 6 ]     So no block waits for another, and nothing in the
//   tile 2   [ cluster 2             | cluster 5 ]     workspace is read before it has been written.
//   tile 3   [ cluster 3             | cluster 6 ]
//   tile 4   [ cluster 4             | cluster 5 ]     Pieces are numbered down the columns of this picture.
#pragma once

#include "gemm/scheduler/raster.cuh"

namespace tw {

// The kBlocks blocks of a cluster share each MMA, and have adjacent rows of weights.
template <class Args, class Stage, int kBlocks>
class StreamKScheduler {
 public:
  __device__ explicit StreamKScheduler(const Args& args) : args_(args.scheduler) {}

  __device__ bool next(Work& work) {
    const int piece = turn_ - args_.tiles;
    if (piece >= args_.pieces) return false;
    uint32_t tile = turn_;
    work.piece = piece;
    work.first_k_block = 0;
    work.k_blocks = args_.k_blocks;
    if (piece < 0) {
      turn_ += gridDim.x / kBlocks;
    } else {
      const auto [split, cut_tile] = args_.cut_tiles.divide(piece);
      tile = args_.tiles + cut_tile;
      work.first_k_block = split * args_.k_blocks_per_split;
      work.k_blocks = min(args_.k_blocks_per_split, args_.k_blocks - work.first_k_block);
      turn_ += piece < args_.long_pieces ? args_.pieces : gridDim.x / kBlocks - args_.long_pieces;
    }

    // The order is that of the result, whose rows are the tokens.
    const RasterPosition at = raster_position(args_, tile);
    work.row = (at.col * kBlocks + ClusterShape<kBlocks, 1>::row()) * Stage::kTileM;
    work.col = at.row * args_.width.value;
    work.spare_cols = Stage::kTileN - args_.width.value;
    work.inner_batch = at.inner_batch;
    work.outer_batch = at.outer_batch;
    return true;
  }

 private:
  const decltype(Args::scheduler)& args_;
  uint32_t turn_ = blockIdx.x / kBlocks;  // counts the whole tiles, then the pieces
};

}  // namespace tw
