// The pipeline that feeds Blackwell's tensor cores. It differs from Pipeline in that the MMAs, and no thread,
// arrive at `empty`.
#pragma once

#include "include/pipeline.cuh"
#include "mma/tcgen05.cuh"

namespace tw {

// With 2-CTA MMAs, both blocks' loads complete the leader's `full`, and the MMAs arrive at both `empty`s.
template <int kStages, class Group>
class Tcgen05Pipeline {
 public:
  using State = PipelineState<kStages>;

  __device__ void init(int producer_arrivals) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(producer_arrivals);
      empty_[stage].init(1);
    }
  }

  // Waits until the stage is empty, and returns this block's `full` barrier.
  __device__ Barrier& producer_acquire(State state) {
    empty_[state.stage].wait(state.phase ^ 1);
    return full_[state.stage];
  }

  __device__ void consumer_wait(State state) {
    full_[state.stage].wait(state.phase);
    tmem_fence_after_sync();
  }

  // Called by the thread that issued the stage's MMAs. The stage becomes empty when they have ended.
  __device__ void consumer_release(State state) { Group::commit(empty_[state.stage]); }

  // A block must not exit while an MMA can still arrive at its barriers, so the producer waits for them.
  __device__ void producer_tail(State state) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage, state.advance()) producer_acquire(state);
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};

}  // namespace tw
