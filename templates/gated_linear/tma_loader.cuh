// Fills the stages by TMA, with a tensor map for each half of the weights. So `gate` and `up` may be any two
// arrays, or any two views of one.
#pragma once

#include "gemm/interleaved_halves.cuh"
#include "gemm/loader/tma.cuh"

namespace tw {

// Who fetches the halves. Two blocks have adjacent rows of x, and fetch one half each: for both of them by
// multicast, or for a 2-CTA MMA, which reads each block's own.
enum class Halves { kOneBlock, kMulticast, kCtaPair };

// If kSwapped, the weights are the MMA's first operand.
template <class Args, class Stage_, Halves kHalves = Halves::kOneBlock, bool kSwapped = false>
class GatedTmaLoader {
  using Dense = TmaLoader<Args, Stage_, ClusterShape<1, 1>>;
  static constexpr int kOwnHalves = kHalves == Halves::kOneBlock ? 2 : 1;

 public:
  using Stage = Stage_;
  static constexpr int kArrivals = Dense::kArrivals, kWarps = Dense::kWarps, kRegisters = Dense::kRegisters;
  static constexpr int kMulticastBlocks = kHalves == Halves::kMulticast ? 2 : 1;

  __device__ explicit GatedTmaLoader(const Args& args) : args_(args.loader) {}

  __device__ void prefetch() const {
    args_.x.prefetch();
#pragma unroll
    for (int own = 0; own < kOwnHalves; ++own) args_.halves[half_of(own)].prefetch();
  }

  // Runs before pdl_wait(), as TmaLoader's does.
  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler scheduler) const {
    Work work;
    if (!scheduler.next(work)) return;
    const int k_blocks = min(args_.weights_access.prefetched_k_blocks, work.k_blocks);
#pragma unroll 1
    for (int i = 0; i < k_blocks; ++i) {
      for_each_box(work, work.first_k_block + i,
                   [&](int half, int, TmaCoord at) { tma_prefetch(args_.halves[half], at); });
    }
  }

  static __device__ bool takes_part(int warp) { return Dense::takes_part(warp); }

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) const {
    // A pair's bytes all count at its leader. The peer's may come first, but the phase needs this arrival
    // too.
    if (kHalves != Halves::kCtaPair) {
      full.arrive_and_expect_tx(sizeof(Stage));
    } else if (cluster_rank() == 0) {
      full.arrive_and_expect_tx(2 * sizeof(Stage));
    }

    const auto load_box = [&](void* box, const TensorMap& map, TmaCoord at, L2Policy policy) {
      if constexpr (kHalves == Halves::kCtaPair) {
        tma_load_2cta(box, map, at, full, policy);
      } else {
        tma_load(box, map, at, full, policy);
      }
    };
    for_each_box(work, k_block, [&](int half, int atom, TmaCoord at) {
      void* const box = box_of(operand<!kSwapped>(stage), half, atom);
      if constexpr (kHalves == Halves::kMulticast) {
        tma_multicast(box, args_.halves[half], at, full, 0b11);
      } else {
        load_box(box, args_.halves[half], at, Dense::policy_of(args_.weights_access));
      }
    });
    TmaCoord at = Dense::template corner<Tile>(kSwapped ? work.col : work.row, k_block * Stage::kTileK, work,
                                               args_.x_access.batches);
#pragma unroll
    for (int atom = 0; atom < Tile::kAtoms; ++atom, at.col += Tile::kAtomCols)
      load_box(operand<kSwapped>(stage).atoms[atom], args_.x, at, Dense::policy_of(args_.x_access));
  }

 private:
  // Both operands are K-major, so this one has the swizzle atoms of either.
  using Tile = typename Stage::A;

  static __device__ int half_of(int own) { return kOwnHalves == 2 ? own : cluster_rank(); }

  template <bool kSecond>
  static __device__ auto& operand(Stage& stage) {
    if constexpr (kSecond) {
      return stage.b;
    } else {
      return stage.a;
    }
  }

  template <class Weights>
  static __device__ void* box_of(Weights& tile, int half, int atom) {
    return tile.atoms[atom][kHalves == Halves::kCtaPair ? 0 : half * Weights::kRows / 2];
  }

  template <class Half>
  static __device__ void* box_of(InterleavedHalves<Half>& tile, int half, int atom) {
    return tile.halves[half].atoms[atom];
  }

  // Of the weights that this block fetches for one k-block.
  template <class Visit>
  static __device__ void for_each_box(const Work& work, int k_block, Visit visit) {
#pragma unroll
    for (int own = 0; own < kOwnHalves; ++own) {
#pragma unroll
      for (int atom = 0; atom < Tile::kAtoms; ++atom)
        visit(
            half_of(own), atom,
            TmaCoord{k_block * Stage::kTileK + atom * Tile::kAtomCols, kSwapped ? work.row : work.col, 0, 0});
    }
  }

  const decltype(Args::loader)& args_;
};

}  // namespace tw
