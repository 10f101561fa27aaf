// The ring of stages through which a producer feeds consumers.
#pragma once

#include "include/barrier.cuh"

// One party's place in the ring. The phase flips with each lap.
template <int kStages>
struct RingCursor {
  int stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  __device__ void skip(uint32_t steps) {
    steps += stage;
    stage = steps % kStages;
    phase ^= steps / kStages % 2;
  }
};

// With kBlocks > 1 every block writes into its peers' stages too, so a stage is empty only when the
// consumers of all of them have released it.
template <int kStages, int kBlocks>
class Ring {
 public:
  using Cursor = RingCursor<kStages>;

  __device__ void init(int producer_arrivals, int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producer_arrivals);
      empty_[stage].init(consumer_warps * kBlocks);
    }
  }

  // Waits until the stage may be overwritten, and returns the barrier to signal when it has been.
  __device__ Barrier& acquire(Cursor cursor) {
    // A fresh barrier reports the opposite phase as complete, so the first lap never waits.
    empty_[cursor.stage].wait(cursor.phase ^ 1);
    return full_[cursor.stage];
  }

  __device__ void await(Cursor cursor) { full_[cursor.stage].wait(cursor.phase); }

  // Called by a whole warp, whose reads of the stage must have completed.
  __device__ void release(int stage) {
    if constexpr (kBlocks == 1) {
      if (lane_index() == 0) empty_[stage].arrive();
    } else {
      if (lane_index() < kBlocks) empty_[stage].arrive_at(lane_index());
    }
  }

  // Keeps the producer, and so its block, alive until no peer can signal it any more.
  __device__ void drain(Cursor cursor) {
    if constexpr (kBlocks > 1) {
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage, cursor.advance()) acquire(cursor);
    }
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};
