// Fills the stages of mma_sync_loop.cuh by cp.async, from every thread.
#pragma once

#include "include/async_copy.cuh"

template <class Args, class Stage, int kStages, int kThreads>
class AsyncCopyLoader {
 public:
  struct Shared {
    Stage stages[kStages];
  };

  __device__ explicit AsyncCopyLoader(const Args& args) : args_(args) {}

  __device__ void init() {}

  __device__ void begin(const Work& work) {
    a_.begin(global_a<Stage::kTileK>(args_, work));
    b_.begin(global_b<Stage::kTileK>(args_, work));
  }

  // Steps past the tile's last are zeros, which keeps the count of groups the same to the end.
  __device__ void fetch(uint32_t stage, int part, int parts) {
    constexpr int kCopies = CopyA::kCopies + CopyB::kCopies;
#pragma unroll
    for (int index = 0; index < kCopies; ++index) {
      if (index * parts / kCopies != part) continue;
      if (index < CopyA::kCopies) {
        a_.copy(stage, index);
      } else {
        b_.copy(stage + sizeof(Stage::a), index - CopyA::kCopies);
      }
    }
  }

  __device__ void commit(uint32_t) { commit_copies(); }

  __device__ void await() {
    await_copies<kStages - 2>();
    __syncthreads();
  }

  __device__ void drain() {
    await_copies<0>();
    __syncthreads();
  }

 private:
  using CopyA = AsyncTileCopy<typename Stage::A, kThreads>;
  using CopyB = AsyncTileCopy<typename Stage::B, kThreads>;

  const Args& args_;
  CopyA a_;
  CopyB b_;
};
