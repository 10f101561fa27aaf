// Fills the stages of Hopper's and Blackwell's loops: an expert's weights by TMA, and x by TMA too if its
// rows are sorted. If not, they are gathered by cp.async.
#pragma once

#include "grouped_matmul/rows.cuh"
#include "include/cp_async.cuh"
#include "include/tma.cuh"

namespace tw {

// An MMA may read what cp.async wrote only after a proxy fence in the writer, once the copy has landed. The
// fence holds a memory barrier, which might wait for later copies too. So kWarps warps take whole k-blocks in
// turn: each sees its own k-block land, while the others have theirs in flight.
//
// With 2-CTA, each block loads its own rows and one half of the weights, and signals the leader.
template <class Args, class Stage_, int kWarps_, int kBoxRows>
class GroupedTmaLoader {
  static constexpr int kBlocks = Stage_::kTileN / Stage_::B::kExtentMN;

 public:
  using Stage = Stage_;
  static constexpr int kArrivals = 1 + kBlocks;  // for TMA's boxes, and for each gather
  static constexpr int kMulticastBlocks = 1;
  static constexpr int kWarps = kWarps_, kRegisters = 56;

  __device__ explicit GroupedTmaLoader(const Args& args) : args_(args) {}

  // Which expert a block has is known only after pdl_wait().
  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler) const {}

  __device__ void prefetch() const {
    args_.loader.weights.prefetch();
    if (!gathers()) args_.loader.sorted_x.prefetch();
  }

  static __device__ bool takes_part(int) { return true; }

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) {
    if (elect_one()) load_boxes(stage, full, work, k_block * Stage::kTileK);
    if (gathers()) {
      if (work.row != found_row_) find_rows(work);
      gather(stage.a, rows_of(work), k_block * Stage::kTileK);
    }
    if (!elect_one()) return;
    if constexpr (kBlocks == 1) {
      full.arrive();
    } else {
      full.arrive_at(0);
    }
  }

 private:
  using X = typename Stage::A;
  using Weights = typename Stage::B;
  using Layout = OperandLayout<X>;
  static constexpr int kRowsPerLane = Stage::kTileM / kWarpThreads;
  static constexpr int kPassRows = kWarpThreads / Layout::kAtomChunks;
  static_assert(X::kKMajor && X::kAtoms == 1);
  static_assert(kBlocks == 1 || kBoxRows == Stage::kTileM, "the leader expects as much for its peer");

  static __device__ int rank() { return ClusterShape<kBlocks, 1>::row(); }
  __device__ bool gathers() const { return args_.loader.x.by_slot; }

  // The last box of x may reach into the next expert's rows. Their products are never stored.
  __device__ void load_boxes(Stage& stage, Barrier& full, const Work& work, int k) const {
    constexpr int kMostBoxes = Stage::kTileM / kBoxRows;
    const int boxes = gathers() ? 0 : max(1, min((rows_of(work) + kBoxRows - 1) / kBoxRows, kMostBoxes));
    if (rank() == 0)
      full.arrive_and_expect_tx(kBlocks * (sizeof(Weights) + boxes * (sizeof(X) / kMostBoxes)));
#pragma unroll
    for (int box = 0; box < kMostBoxes; ++box) {
      const int row = box * kBoxRows;
      if (box < boxes) load_box(stage.a, row, args_.loader.sorted_x, {k, work.row + row, 0, 0}, full);
    }

    constexpr int kHalfCols = Stage::kTileN / 2;
    constexpr int kBoxCols = Weights::kKMajor ? kHalfCols : Weights::kAtomCols;
#pragma unroll
    for (int col = 0; col < Weights::kExtentMN; col += kBoxCols) {
      const int n = work.col + (rank() + col / kHalfCols) * args_.loader.half_distance + col % kHalfCols;
      const TmaCoord corner = {Weights::kKMajor ? k : n, Weights::kKMajor ? n : k, expert_of(work), 0};
      load_box(stage.b, col, args_.loader.weights, corner, full);
    }
  }

  template <class Operand>
  static __device__ void load_box(Operand& tile, int mn, const TensorMap& map, TmaCoord at, Barrier& full) {
    uint8_t* const box = reinterpret_cast<uint8_t*>(&tile) + Operand::offset_of(mn, 0);
    if constexpr (kBlocks == 1) {
      tma_load(box, map, at, full);
    } else {
      tma_load_2cta(box, map, at, full);
    }
  }

  __device__ void find_rows(const Work& work) {
    found_row_ = work.row;
    const TileRows rows(args_, work, /*by slot*/ true);
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      chunks_to_row_[i] =
          row_offset(args_.loader.x, rows.index(i * kWarpThreads + lane_index())) / kChunkBytes;
    }
  }

  // Neighbouring lanes take a row, so each cache line is asked for once. Far past the expert's last row the
  // tile keeps whatever it held: no row's sums depend on another row.
  __device__ void gather(X& tile, int rows, int k) const {
    const int own_row = lane_index() / Layout::kAtomChunks;
    const int own_col = lane_index() % Layout::kAtomChunks * Layout::kChunkElements;
    const uint8_t* source = args_.loader.x.address + (k + own_col) * int64_t{Layout::kElementBytes};
    // Left to itself, the compiler adds the start of x anew for each row.
    asm("" : "+l"(source));
    const uint32_t target = Layout::stored(own_row, own_col);
    const int rows_left = k + own_col < args_.k ? rows - own_row : 0;
#pragma unroll
    for (int row = 0; row < Stage::kTileM; row += kPassRows) {
      if (row % 16 == 0 && row >= rows) break;
      const int chunks = __shfl_sync(~0u, chunks_to_row_[row / kWarpThreads], row % kWarpThreads + own_row);
      cp_async(shared_address(&tile) + Layout::moved(target, Layout::stored(row, 0)),
               source + chunks * int64_t{kChunkBytes}, row < rows_left, 0);
    }
    cp_async_commit();
    cp_async_wait<0>();
    fence_proxy_async();
    __syncwarp();
  }

  const Args& args_;
  int found_row_ = -1;
  int chunks_to_row_[kRowsPerLane];  // of rows lane, lane + 32 and so on: one shuffle hands each over
};

}  // namespace tw
