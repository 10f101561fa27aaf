// Fills the stages of Hopper's and Blackwell's loops for many rows and quantised weights. TMA loads x, and
// the producer's warps decode the weights, so the MMAs and the epilogue are those of 16-bit weights.
//
// Each warp owns a stage. A k-block's decoding takes it as long as several k-blocks' MMAs, which they take in
// turn. With 2-CTA, each block loads its own rows of x and one half of the weights, and signals the leader.
#pragma once

#include "gemm/loader/tma.cuh"
#include "gemm/quantized/decoded_tile.cuh"

namespace tw {

template <class Args, class Stage_, int kWarps_>
class DecodingLoader {
  static constexpr int kBlocks = Stage_::kTileN / Stage_::B::kExtentMN;

 public:
  using Stage = Stage_;
  static constexpr int kArrivals = 1 + kBlocks;  // for TMA's boxes, and for each block's weights
  static constexpr int kMulticastBlocks = 1;
  static constexpr int kWarps = kWarps_, kRegisters = 56;

  __device__ explicit DecodingLoader(const Args& args) : args_(args) {}

  __device__ void prefetch() const { args_.loader.x.prefetch(); }

  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler) const {}

  static __device__ bool takes_part(int) { return true; }

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) const {
    const int rank = ClusterShape<kBlocks, 1>::row();
    const DecodedTile<Args, typename Stage::B, 2 / kBlocks> weights(args_, stage.b, work, k_block, rank);
    weights.start();
    if (elect_one()) {
      const TmaCoord at = TmaLoader<Args, Stage, ClusterShape<1, 1>>::template corner<typename Stage::A>(
          work.row, k_block * Stage::kTileK, work, args_.loader.batches);
      if (rank == 0) full.arrive_and_expect_tx(kBlocks * sizeof(stage.a));
      if constexpr (kBlocks == 1) {
        tma_load(&stage.a, args_.loader.x, at, full);
      } else {
        tma_load_2cta(&stage.a, args_.loader.x, at, full);
      }
    }
    weights.finish();
    if (!elect_one()) return;
    if constexpr (kBlocks == 1) {
      full.arrive();
    } else {
      full.arrive_at(0);
    }
  }

 private:
  const Args& args_;
};

}  // namespace tw
