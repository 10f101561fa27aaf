// Fills the stages of mma_sync_loop.cuh by TMA. One of the multiplying threads issues the loads, and the
// block's barrier at each step tells it that a stage is empty.
#pragma once

#include "gemm/loader/tma.cuh"
#include "include/pipeline.cuh"

namespace tw {

// Boxes is a loader of wgmma_loop.cuh, which knows what a step loads.
template <class Args, class Stage, int kStages, int kThreads,
          class Boxes = TmaLoader<Args, Stage, ClusterShape<1, 1>>>
class InlineTmaLoader {
 public:
  struct Shared {
    Stage stages[kStages];
    Barrier full[kStages];
  };

  __device__ explicit InlineTmaLoader(const Args& args) : boxes_(args) {}

  __device__ void init() {
    if (warp_ == 0 && elect_one()) {
      boxes_.prefetch();
      for (Barrier& full : dynamic_shared<Shared>().full) full.init(1);
      fence_barrier_init();
    }
    __syncthreads();
  }

  __device__ void begin(const Work& work) {
    work_ = work;
    unfetched_ = work.steps;
  }

  __device__ void fetch(uint32_t address, int part, int) {
    if (part != 0 || warp_ != 0 || unfetched_ <= 0) return;
    if (elect_one()) {
      Stage& stage = *static_cast<Stage*>(__cvta_shared_to_generic(address));
      const int step = work_.first_step + work_.steps - unfetched_;
      boxes_.load(stage, dynamic_shared<Shared>().full[filling_.stage], work_, step);
    }
    filling_.advance();
  }

  __device__ void commit(uint32_t) { --unfetched_; }

  // The loop runs kStages - 1 commits ahead, and awaits one step past the tile's last.
  __device__ void await() {
    drain();
    if (unfetched_ + kStages - 1 > 0) {
      dynamic_shared<Shared>().full[reading_.stage].wait(reading_.phase);
      reading_.advance();
    }
  }

  // TMA may overwrite what this thread has read or written only after a proxy fence.
  __device__ void drain() {
    fence_proxy_async();
    __syncthreads();
  }

 private:
  const Boxes boxes_;
  const int warp_ = warp_index();
  Work work_;
  int unfetched_;
  // Barriers are taken in turn, whichever stage a step goes to.
  PipelineState<kStages> filling_, reading_;
};

}  // namespace tw
