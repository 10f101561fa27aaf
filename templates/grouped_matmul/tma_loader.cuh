// Fills the stages of Hopper's and Blackwell's loops: an expert's weights by TMA, and x by TMA too if its
// rows are sorted. If not, they are gathered by cp.async.
#pragma once

#include "grouped_matmul/rows.cuh"
#include "include/cp_async.cuh"
#include "include/tma.cuh"

namespace tw {

template <class Args, class Tile, int kHalves>
class DecodedTile;

// An MMA may read what cp.async wrote only after a proxy fence in the writer, once the copy has landed. The
// fence holds a memory barrier, which might wait for later copies too. So kWarps warps take whole k-blocks in
// turn: each sees its own k-block land, while the others have theirs in flight.
//
// If kSwapped, the weights are the MMAs' first operand. With 2-CTA, each block then loads its own weights and
// half of the rows, and signals the leader.
//
// If kDecodes, the weights are quantised, and the warp decodes them in place of TMA: see decoding_loader.cuh.
template <class Args, class Stage_, bool kSwapped, int kWarps_, int kBoxRows, bool kDecodes = false>
class GroupedTmaLoader {
  static constexpr int kBlocks = Stage_::kTileN / Stage_::B::kExtentMN;
  static_assert(kBlocks == 1 || kSwapped);

 public:
  using Stage = Stage_;
  static constexpr int kArrivals = 1 + kBlocks;  // for TMA's boxes, and for each gather
  static constexpr int kMulticastBlocks = 1;
  static constexpr int kWarps = kWarps_, kRegisters = kDecodes ? 72 : 56;

  __device__ explicit GroupedTmaLoader(const Args& args) : args_(args) {}

  // Which expert a block has is known only after pdl_wait(). So it is the kernel before that prefetches.
  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler) const {}

  __device__ void prefetch() const {
    if constexpr (!kDecodes) args_.loader.weights.prefetch();
    if (!gathers()) args_.loader.sorted_x.prefetch();
  }

  static __device__ bool takes_part(int) { return true; }

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) {
    if constexpr (kSwapped) {
      fill(stage.b, stage.a, full, work, k_block * Stage::kTileK);
      if (k_block + 1 == work.end_k_block()) prefetch_next_weights(work);
    } else {
      fill(stage.a, stage.b, full, work, k_block * Stage::kTileK);
    }
    if (!elect_one()) return;
    if constexpr (kBlocks == 1) {
      full.arrive();
    } else {
      full.arrive_at(0);
    }
  }

 private:
  static constexpr int kBlockRows = kSwapped ? Stage::B::kExtentMN : Stage::A::kExtentMN;
  static constexpr int kRowsPerLane = (kBlockRows + kWarpThreads - 1) / kWarpThreads;

  static __device__ int rank() { return ClusterShape<kBlocks, 1>::row(); }
  __device__ bool gathers() const { return args_.loader.x.by_slot; }

  template <class X, class Weights>
  __device__ void fill(X& x, Weights& weights, Barrier& full, const Work& work, int k) {
    static_assert(X::kKMajor && X::kAtoms == 1);
    const int share = kBlockRows - work.spare_cols / kBlocks, first_row = rank() * share;
    if constexpr (kDecodes) DecodedTile<Args, Weights, 2>(args_, weights, work, k / Stage::kTileK).start();
    if (elect_one()) {
      // The last box may reach into the next expert's rows. Their products are never stored.
      const int boxes = gathers() ? 0 : (min(rows_of(work), share) + kBoxRows - 1u) / kBoxRows;
      if (rank() == 0)
        full.arrive_and_expect_tx(kBlocks *
                                  ((kDecodes ? 0 : sizeof(Weights)) + boxes * X::offset(kBoxRows, 0)));
      if constexpr (!kDecodes) load_weights(weights, full, work, k);
#pragma unroll
      for (int box = 0; box < kBlockRows / kBoxRows; ++box) {
        const TmaCoord corner = {k, work.row + first_row + box * kBoxRows, 0, 0};
        if (box < boxes) load_box(x, box * kBoxRows, args_.loader.sorted_x, corner, full);
      }
    }
    if (gathers()) {
      if (work.row != found_row_) find_rows(work, first_row);
      gather(x, min(rows_of(work) - first_row, share), k);
    }
    if constexpr (kDecodes) DecodedTile<Args, Weights, 2>(args_, weights, work, k / Stage::kTileK).finish();
  }

  // Interleaved rows come apart along the map's last axis. Interleaved columns cannot, and so alternate.
  template <class Weights>
  __device__ void load_weights(Weights& weights, Barrier& full, const Work& work, int k) const {
    constexpr int kHalfCols = Weights::kExtentMN / 2;
    constexpr int kBoxCols = Weights::kKMajor ? kHalfCols : Weights::kAtomCols;
    const L2Policy policy = L2Policy::evict_first_if(args_.loader.read_once);
    const int first = Weights::kKMajor ? work.col : work.col << args_.loader.interleaved;
#pragma unroll
    for (int col = 0; col < Weights::kExtentMN; col += kBoxCols) {
      const int half = col / kHalfCols;
      const int n = first + half * args_.loader.half_distance + col % kHalfCols;
      const TmaCoord corner = Weights::kKMajor
                                  ? TmaCoord{k, n, expert_of(work), half ? args_.loader.interleaved : 0}
                                  : TmaCoord{n, k, expert_of(work), 0};
      load_box(weights, col, args_.loader.weights, corner, full, policy);
    }
  }

  template <class Operand, class... Policy>
  static __device__ void load_box(Operand& tile, int mn, const TensorMap& map, TmaCoord at, Barrier& full,
                                  Policy... policy) {
    uint8_t* const box = reinterpret_cast<uint8_t*>(&tile) + Operand::offset_of(mn, 0);
    if constexpr (kBlocks == 1) {
      tma_load(box, map, at, full, policy...);
    } else {
      tma_load_2cta(box, map, at, full, policy...);
    }
  }

  // DRAM would be idle from here until the layer's second matmul has found its tiles. That one needs the same
  // experts, so each of an expert's blocks asks L2 for a share of what it will read.
  __device__ void prefetch_next_weights(const Work& work) const {
    const auto& next = args_.scheduler.next_weights;
    if (!next.address || !elect_one()) return;
    const int share = next.shares.divide(blockIdx.x).remainder;
    bulk_prefetch_l2(next.address + expert_of(work) * next.expert_bytes + share * next.share_bytes,
                     next.share_bytes);
  }

  __device__ void find_rows(const Work& work, int first_row) {
    found_row_ = work.row;
    const TileRows rows(args_, work, /*by slot*/ true);
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int slot = rows.index(first_row + i * kWarpThreads + lane_index());
      chunks_to_row_[i] = row_offset(args_.loader.x, slot) / kChunkBytes;
    }
  }

  // Neighbouring lanes take a row, so each cache line is asked for once. Far past the expert's last row the
  // tile keeps whatever it held: no row's sums depend on another row.
  template <class X>
  __device__ void gather(X& tile, int rows, int k) const {
    using Layout = OperandLayout<X>;
    constexpr int kPassRows = kWarpThreads / Layout::kAtomChunks;
    const int own_row = lane_index() / Layout::kAtomChunks;
    const int own_col = lane_index() % Layout::kAtomChunks * Layout::kChunkElements;
    const uint8_t* source = args_.loader.x.address + (k + own_col) * int64_t{Layout::kElementBytes};
    // Left to itself, the compiler adds the start of x anew for each row.
    asm("" : "+l"(source));
    const uint32_t target = Layout::stored(own_row, own_col);
    const int rows_left = k + own_col < args_.k ? rows - own_row : 0;
#pragma unroll
    for (int row = 0; row < kBlockRows; row += kPassRows) {
      if (row % 16 == 0 && row >= rows) break;
      const int chunks = __shfl_sync(~0u, chunks_to_row_[row / kWarpThreads], row % kWarpThreads + own_row);
      cp_async(shared_address(&tile) + Layout::moved(target, Layout::stored(row, 0)),
               source + chunks * int64_t{kChunkBytes}, row < rows_left, 0);
    }
    // Otherwise the decoding ends in the same way.
    if constexpr (!kDecodes) {
      cp_async_commit();
      cp_async_wait<0>();
      fence_proxy_async();
      __syncwarp();
    }
  }

  const Args& args_;
  int found_row_ = -1;
  int chunks_to_row_[kRowsPerLane];  // of rows lane, lane + 32 and so on: one shuffle hands each over
};

}  // namespace tw
