// Fills a GEMM's stages by TMA, from a single thread. In a cluster, the blocks that need the same tile of an
// operand each fetch a slice of it and multicast that to all of them, so that it leaves L2 only once.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/tma.cuh"

namespace tw {

// Cluster is kRows x kCols blocks with adjacent tiles. Those of one row share A, and those of one column B.
template <class Args, class Stage_, class Cluster>
class TmaLoader {
 public:
  using Stage = Stage_;
  static constexpr int kArrivals = 1;  // at a stage's `full` barrier
  static constexpr int kMulticastBlocks = Cluster::kSize;
  static constexpr int kWarps = 1, kRegisters = 24;

  __device__ explicit TmaLoader(const Args& args) : args_(args.loader) {}

  __device__ void prefetch() const {
    args_.a.prefetch();
    args_.b.prefetch();
  }

  // Runs before pdl_wait(). In decode, DRAM would otherwise be idle from the previous kernel's last load
  // until this one's first. The scheduler is a copy, which must find its first tile without reading global
  // memory.
  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler scheduler, int half_of_b = 0) const {
    Work work;
    if (!scheduler.next(work)) return;
    prefetch_slices<typename Stage::A, Cluster::kCols>(args_.a, args_.a_access, work.row, work,
                                                       Cluster::col());
    prefetch_slices<typename Stage::B, Cluster::kRows>(
        args_.b, args_.b_access, work.col + half_of_b * b_extent(work), work, Cluster::row());
  }

  // Asked of every thread of the producer warpgroup.
  static __device__ bool takes_part(int warp) { return warp == 0 && elect_one(); }

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) const {
    const int k = k_block * Stage::kTileK;
    // The slices that peers send complete on this barrier too.
    full.arrive_and_expect_tx(stage_bytes(work));
    load_slice<Cluster::kCols>(stage.a, args_.a,
                               corner<typename Stage::A>(work.row, k, work, args_.a_access.batches), full,
                               policy_of(args_.a_access), Cluster::col(), Cluster::same_row());
    load_slice<Cluster::kRows>(stage.b, args_.b,
                               corner<typename Stage::B>(work.col, k, work, args_.b_access.batches), full,
                               policy_of(args_.b_access), Cluster::row(), Cluster::same_col());
  }

  // The host's boxes of B leave out the tile's spare columns, which the blocks of a 2-CTA MMA share evenly.
  static __device__ int b_extent(const Work& work) {
    return Stage::B::kExtentMN - work.spare_cols / (Stage::kTileN / Stage::B::kExtentMN);
  }

  static __device__ int stage_bytes(const Work& work) {
    return sizeof(typename Stage::A) + sizeof(typename Stage::B) / Stage::B::kExtentMN * b_extent(work);
  }

  template <class Access>
  static __device__ L2Policy policy_of(const Access& access) {
    return L2Policy::evict_first_if(access.read_once);
  }

  // A tensor map cannot have a stride of 0, so a broadcast axis has one matrix and a coordinate of 0.
  template <class Operand>
  static __device__ TmaCoord corner(int mn, int k, const Work& work, int2 batches) {
    const int inner = min(work.inner_batch, batches.x - 1), outer = min(work.outer_batch, batches.y - 1);
    return Operand::kKMajor ? TmaCoord{k, mn, inner, outer} : TmaCoord{mn, k, inner, outer};
  }

  // Each of the kSlices blocks that need this tile fetches a share of its rows for all of them.
  template <int kSlices, class Tile>
  static __device__ void load_slice(Tile& tile, const TensorMap& map, TmaCoord at, Barrier& full,
                                    L2Policy policy, int slice, uint16_t blocks) {
    const int first_row = slice * (Tile::kRows / kSlices);
    at.row += first_row;
#pragma unroll
    for (int atom = 0; atom < Tile::kAtoms; ++atom, at.col += Tile::kAtomCols) {
      if constexpr (kSlices == 1) {
        tma_load(tile.atoms[atom], map, at, full, policy);
      } else {
        tma_multicast(tile.atoms[atom][first_row], map, at, full, blocks);
      }
    }
  }

 private:
  template <class Tile, int kSlices, class Access>
  static __device__ void prefetch_slices(const TensorMap& map, const Access& access, int mn, const Work& work,
                                         int slice) {
    const int k_blocks = min(access.prefetched_k_blocks, work.k_blocks);
#pragma unroll 1
    for (int i = 0; i < k_blocks; ++i) {
      TmaCoord at = corner<Tile>(mn, (work.first_k_block + i) * Stage::kTileK, work, access.batches);
      at.row += slice * (Tile::kRows / kSlices);
#pragma unroll
      for (int atom = 0; atom < Tile::kAtoms; ++atom, at.col += Tile::kAtomCols) tma_prefetch(map, at);
    }
  }

  const decltype(Args::loader)& args_;
};

}  // namespace tw
