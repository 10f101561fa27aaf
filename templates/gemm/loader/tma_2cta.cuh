// Fills the stages for 2-CTA MMAs: each block of the two fetches its own rows of A, and half of B.
#pragma once

#include "gemm/loader/tma.cuh"

namespace tw {

template <class Args, class Stage>
class Tma2CtaLoader : public TmaLoader<Args, Stage, ClusterShape<1, 1>> {
  using Base = TmaLoader<Args, Stage, ClusterShape<1, 1>>;

 public:
  __device__ explicit Tma2CtaLoader(const Args& args) : Base(args), args_(args.loader) {}

  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler scheduler) const {
    Base::prefetch_weights(scheduler, cluster_rank());
  }

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) const {
    const int k = k_block * Stage::kTileK, col = work.col + cluster_rank() * Base::b_extent(work);
    // The peer's bytes may come first. The phase still cannot end without this arrival.
    if (cluster_rank() == 0) full.arrive_and_expect_tx(2 * Base::stage_bytes(work));
    load_tile(stage.a, args_.a,
              Base::template corner<typename Stage::A>(work.row, k, work, args_.a_access.batches), full,
              Base::policy_of(args_.a_access));
    load_tile(stage.b, args_.b,
              Base::template corner<typename Stage::B>(col, k, work, args_.b_access.batches), full,
              Base::policy_of(args_.b_access));
  }

  template <class Tile>
  static __device__ void load_tile(Tile& tile, const TensorMap& map, TmaCoord at, Barrier& full,
                                   L2Policy policy) {
#pragma unroll
    for (int atom = 0; atom < Tile::kAtoms; ++atom, at.col += Tile::kAtomCols) {
      tma_load_2cta(tile.atoms[atom], map, at, full, policy);
    }
  }

 private:
  const decltype(Args::loader)& args_;
};

}  // namespace tw
