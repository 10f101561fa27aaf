// Fills the stages of mma_sync_mainloop.cuh by TMA. One of the multiplying threads issues the loads, and the
// block's barrier at each k-block tells it that a stage is empty.
#pragma once

#include "gemm/loader/tma.cuh"
#include "include/pipeline.cuh"

namespace tw {

// Boxes is a loader of wgmma_mainloop.cuh, which knows what a k-block loads.
template <class Args, class Stage, int kStages, int kThreads,
          class Boxes = TmaLoader<Args, Stage, ClusterShape<1, 1>>>
class InlineTmaLoader {
 public:
  struct Shared {
    Stage stages[kStages];
    Barrier full[kStages];
  };

  __device__ explicit InlineTmaLoader(const Args& args) : boxes_(args) {}

  template <class Scheduler>
  __device__ void init(const Scheduler& scheduler) {
    if (warp_ == 0 && elect_one()) {
      boxes_.prefetch();
      for (Barrier& full : dynamic_shared<Shared>().full) full.init(1);
      fence_barrier_init();
    }
    __syncthreads();
    if (warp_ == 0 && elect_one()) boxes_.prefetch_weights(scheduler);
    __syncwarp();  // or the other lanes could reach the wait first, and hold the warp there
  }

  __device__ void begin(const Work& work) {
    work_ = work;
    unfetched_ = work.k_blocks;
  }

  __device__ void fetch(uint32_t address, int part, int) {
    if (part != 0 || warp_ != 0 || unfetched_ <= 0) return;
    if (elect_one()) {
      Stage& stage = *static_cast<Stage*>(__cvta_shared_to_generic(address));
      const int k_block = work_.end_k_block() - unfetched_;
      boxes_.load(stage, dynamic_shared<Shared>().full[filling_.stage], work_, k_block);
    }
    filling_.advance();
  }

  __device__ void commit(uint32_t) { --unfetched_; }

  // TMA may overwrite what this thread has read or written only after a proxy fence.
  template <int>
  __device__ void wait_before_sync() {
    fence_proxy_async();
  }

  // The loop runs kStages - 1 commits ahead, and waits for one k-block past the tile's last, which never
  // comes.
  __device__ void wait_after_sync() {
    if (unfetched_ + kStages - 1 > 0) {
      dynamic_shared<Shared>().full[reading_.stage].wait(reading_.phase);
      reading_.advance();
    }
  }

 private:
  const Boxes boxes_;
  const int warp_ = warp_index();
  Work work_;
  int unfetched_;
  // Barriers are taken in turn, whichever stage a k-block goes to.
  PipelineState<kStages> filling_, reading_;
};

}  // namespace tw
