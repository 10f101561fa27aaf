// Fills the stages of a pair of blocks that multiply together: each fetches its own rows of A, and half of B.
#pragma once

#include "gemm/loader/tma.cuh"

// As tma_load, but the bytes count on the barrier's twin in the pair's leader.
__device__ inline void tma_load_for_leader(void* box, const TensorMap& map, Corner at, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch),
      "r"(peer_address(&full, 0))
      : "memory");
}

template <class Args, class Stage>
class PairTmaLoader : public TmaLoader<Args, Stage, ClusterShape<1, 1>> {
  using Base = TmaLoader<Args, Stage, ClusterShape<1, 1>>;

 public:
  __device__ explicit PairTmaLoader(const Args& args) : Base(args), args_(args) {}

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int step) const {
    const int k = step * Stage::kTileK, col = work.col + cluster_rank() * Stage::B::kExtentMN;
    // The peer's bytes may come first. The phase still cannot end without this arrival.
    if (cluster_rank() == 0) full.arrive_expecting(2 * sizeof(Stage));
    load_tile(stage.a, args_.a, Base::template corner<typename Stage::A>(work.row, k, work, args_.a_batches),
              full);
    load_tile(stage.b, args_.b, Base::template corner<typename Stage::B>(col, k, work, args_.b_batches),
              full);
  }

  template <class Tile>
  static __device__ void load_tile(Tile& tile, const TensorMap& map, Corner at, Barrier& full) {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel, at.col += Tile::kPanelCols) {
      tma_load_for_leader(tile.panels[panel], map, at, full);
    }
  }

 private:
  const Args& args_;
};
