// Fills the stages of sync_loop.cuh by TMA. One of the multiplying threads issues the loads, and the
// block's barrier at each step tells it that a stage is empty.
#pragma once

#include "include/ring.cuh"
#include "include/tma_loader.cuh"

template <class Args, class Stage, int kStages, int kThreads>
class InlineTmaLoader {
 public:
  struct Shared {
    Stage stages[kStages];
    Barrier full[kStages];
  };

  __device__ explicit InlineTmaLoader(const Args& args) : args_(args) {}

  __device__ void init() {
    if (warp_ == 0 && elect_one()) {
      args_.a.prefetch();
      args_.b.prefetch();
      for (Barrier& full : dynamic_shared<Shared>().full) full.init(1);
      publish_barriers();
    }
    __syncthreads();
  }

  __device__ void begin(const Work& work) {
    const int k = work.first_step * Stage::kTileK;
    a_ = Tma::template corner<typename Stage::A>(work.row, k, work, args_.a_batches);
    b_ = Tma::template corner<typename Stage::B>(work.col, k, work, args_.b_batches);
    unfetched_ = work.steps;
  }

  __device__ void fetch(uint32_t address, int part, int) {
    if (part != 0 || warp_ != 0 || unfetched_ <= 0) return;
    if (elect_one()) {
      Stage& stage = *static_cast<Stage*>(__cvta_shared_to_generic(address));
      Barrier& full = dynamic_shared<Shared>().full[filling_.stage];
      full.arrive_expecting(sizeof(Stage));
      Tma::template load_slice<1>(stage.a, args_.a, a_, full, 0, 0);
      Tma::template load_slice<1>(stage.b, args_.b, b_, full, 0, 0);
    }
    filling_.advance();
    (Stage::A::kKMajor ? a_.col : a_.row) += Stage::kTileK;
    (Stage::B::kKMajor ? b_.col : b_.row) += Stage::kTileK;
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
    publish_to_async_proxy();
    __syncthreads();
  }

 private:
  using Tma = TmaLoader<Args, Stage, ClusterShape<1, 1>>;

  const Args& args_;
  const int warp_ = warp_index();
  Corner a_, b_;
  int unfetched_;
  // Barriers are taken in turn, whichever stage a step goes to.
  RingCursor<kStages> filling_, reading_;
};
