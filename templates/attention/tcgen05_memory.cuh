// What the warps of Blackwell's attention hand to each other, in TMEM and in shared memory.
#pragma once

#include "attention/exponential.cuh"
#include "attention/tma_producer.cuh"
#include "mma/tcgen05_pipeline.cuh"

namespace tw {

// A task's rows are this many tiles of queries, each with a row in every lane of TMEM.
constexpr int kQueryTiles = 2;

// The tiles take turns in one place for scores, which is free once they are in registers. That leaves room
// for the weights elsewhere, so a tile's next scores can be made while its softmax still runs.
template <int kTileN, int kHeadDim>
class AttentionTmem {
 public:
  __device__ explicit AttentionTmem(uint32_t start) : start_(start) {}

  __device__ uint32_t scores() const { return start_; }
  __device__ uint32_t weights(int tile) const { return start_ + kTileN + tile * kTileColumns; }
  __device__ uint32_t sums(int tile) const { return weights(tile) + kWeightColumns; }

 private:
  static constexpr int kWeightColumns = kTileN / 2, kTileColumns = kWeightColumns + kHeadDim;
  static_assert(kTileN + kQueryTiles * kTileColumns <= kTmemColumns);

  const uint32_t start_;
};

// What a tile's softmax has to say of one step's sums: their decay, or their denominators if it was the last.
struct Report {
  float decays[kTmemLanes];
  Denominator denominators[kTmemLanes];
  Barrier written;

  // By a whole warp, for its rows.
  __device__ void send() {
    __syncwarp();
    if (elect_one()) written.arrive();
  }
};

// Each barrier completes one phase in each step, through all of a block's tasks.
struct TileSignals {
  Barrier scores_made, scores_loaded;
  Barrier operands_ready;  // the weights are stored, and the sums rescaled or read
  Barrier sums_made;
  // Two are enough with no signal back: storing weights waits for an MMA that waited for the report before
  // last.
  Report reports[2];

  __device__ void init() {
    scores_made.init(1);
    scores_loaded.init(kWarpgroupWarps);
    operands_ready.init(2 * kWarpgroupWarps);
    sums_made.init(1);
    for (Report& report : reports) report.written.init(kWarpgroupWarps);
  }
};

// Counts steps through all of a block's tasks.
struct Step {
  uint32_t index = 0;

  __device__ Step previous() const { return {index - 1}; }
  // A fresh barrier reports the step before the first as complete.
  __device__ int phase() const { return index % 2; }
  __device__ int report() const { return index % 2; }
  __device__ int report_phase() const { return index / 2 % 2; }
};

template <int kStages>
using BlockRing = Tcgen05Pipeline<kStages, CtaGroup<1>>;

template <class Q, class K, class V, int kStages>
struct AttentionShared {
  using Stages = AttentionStages<Q, K, V, kQueryTiles, kStages, BlockRing>;
  using Tmem = AttentionTmem<K::kRows, V::kCols>;

  Stages stages;
  TileSignals tiles[kQueryTiles];
  uint32_t tmem_start;

  __device__ void init() {
    for (TileSignals& tile : tiles) tile.init();
    stages.init();
  }
};

// The warp's accesses to TMEM must have been awaited, which the whole warp does together.
__device__ inline void hand_over_tmem(Barrier& barrier) {
  tmem_fence_before_sync();
  if (elect_one()) barrier.arrive();
}

__device__ inline void take_over_tmem(Barrier& barrier, Step step) {
  barrier.wait(step.phase());
  tmem_fence_after_sync();
}

__device__ inline void sync_tmem_users() {
  tmem_fence_before_sync();
  __syncthreads();
  tmem_fence_after_sync();
}

}  // namespace tw
