// A pipeline: stages of shared memory that a producer fills and consumers empty, round and round. Each stage
// has two mbarriers. `full` completes when its data has landed, and `empty` when every consumer has read it.
#pragma once

#include "include/barrier.cuh"

namespace tw {

// One party's place in a pipeline. An mbarrier tells its phases apart only by parity, so `phase` flips each
// time that the stages wrap around.
template <int kStages>
struct PipelineState {
  int stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  __device__ void skip(uint32_t stages) {
    stages += stage;
    stage = stages % kStages;
    phase ^= stages / kStages % 2;
  }
};

// With kBlocks > 1, TMA multicast writes into the stages of every block of the cluster. A stage is then empty
// only when the consumers of all those blocks have released it.
template <int kStages, int kBlocks = 1>
class Pipeline {
 public:
  using State = PipelineState<kStages>;

  __device__ void init(int producer_arrivals, int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producer_arrivals);
      empty_[stage].init(consumer_warps * kBlocks);
    }
  }

  // Waits until the stage is empty, and returns its `full` barrier for the loads to complete.
  __device__ Barrier& producer_acquire(State state) {
    // A fresh barrier reports the opposite phase as complete, so the first time round never waits.
    empty_[state.stage].wait(state.phase ^ 1);
    return full_[state.stage];
  }

  __device__ void consumer_wait(State state) { full_[state.stage].wait(state.phase); }

  // Called by a whole warp, whose reads of the stage must have completed.
  __device__ void consumer_release(int stage) {
    if constexpr (kBlocks == 1) {
      if (lane_index() == 0) empty_[stage].arrive();
    } else {
      if (lane_index() < kBlocks) empty_[stage].arrive_at(lane_index());
    }
  }

  // A block must not exit while another can still arrive at its barriers, so the producer waits for them.
  __device__ void producer_tail(State state) {
    if constexpr (kBlocks > 1) {
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage, state.advance()) producer_acquire(state);
    }
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};

}  // namespace tw
