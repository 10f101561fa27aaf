// Fills the stages of sync_loop.cuh by TMA. One of the multiplying threads issues the loads, and the
// block's barrier at each step tells it that a stage is empty.
#pragma once

#include "include/tma_loader.cuh"

template <class Args, class Stage, int kStages, int kThreads>
class InlineTmaLoader {
 public:
  struct Shared {
    Stage stages[kStages];
    Barrier full[kStages];
  };

  __device__ explicit InlineTmaLoader(const Args& args) : tma_(args) {}

  __device__ void init(Shared& shared) {
    if (warp_ == 0 && elect_one()) {
      tma_.prefetch();
      for (Barrier& full : shared.full) full.init(1);
      publish_barriers();
    }
    __syncthreads();
  }

  __device__ void begin(const Work& work) {
    work_ = work;
    fetched_ = 0;
  }

  __device__ void fetch(Shared& shared, int stage, int part, int) {
    if (part == 0 && warp_ == 0 && fetched_ < work_.steps && elect_one()) {
      tma_.load(shared.stages[stage], shared.full[stage], work_, work_.first_step + fetched_);
    }
  }

  __device__ void commit(Shared&, int) { ++fetched_; }

  __device__ void await(Shared& shared, int stage) {
    drain();
    if (fetched_ - (kStages - 1) < work_.steps) {
      shared.full[stage].wait(phases_ >> stage & 1);
      phases_ ^= 1 << stage;
    }
  }

  // TMA may overwrite what this thread has read or written only after a proxy fence.
  __device__ void drain() {
    publish_to_async_proxy();
    __syncthreads();
  }

 private:
  TmaLoader<Args, Stage, ClusterShape<1, 1>> tma_;
  const int warp_ = warp_index();
  Work work_;
  int fetched_;
  uint32_t phases_ = 0;  // a bit for each stage: every tile starts at the first, so their laps differ
};
