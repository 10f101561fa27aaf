// Fills the stages of mma_sync_loop.cuh by cp.async: gathered rows of x, and an expert's weights.
#pragma once

#include "grouped_matmul/halves_copy.cuh"
#include "grouped_matmul/row_gather.cuh"

namespace tw {

template <class Args, class Stage, int kStages, int kThreads>
class GroupedAsyncCopyLoader {
 public:
  struct Shared {
    Stage stages[kStages];
  };

  __device__ explicit GroupedAsyncCopyLoader(const Args& args) : args_(args) {}

  __device__ void init() {}

  __device__ void begin(const Work& work) {
    x_.begin(args_, work);
    weights_.begin(args_, work);
  }

  // The weights go first: they come from DRAM, and need no slot to be looked up.
  __device__ void fetch(uint32_t stage, int part, int parts) {
    constexpr int kCopies = Weights::kCopies + Gather::kCopies;
#pragma unroll
    for (int index = 0; index < kCopies; ++index) {
      if (index * parts / kCopies != part) continue;
      if (index < Weights::kCopies) {
        weights_.copy(stage + sizeof(Stage::a), index);
      } else {
        x_.copy(stage, index - Weights::kCopies);
      }
    }
  }

  __device__ void commit(uint32_t) { cp_async_commit(); }

  __device__ void await() { settle<kStages - 2>(); }

  __device__ void drain() { settle<0>(); }

 private:
  using Weights = HalvesCopy<typename Stage::B::Half, kThreads>;
  using Gather = RowGather<typename Stage::A, kThreads>;

  template <int kPending>
  static __device__ void settle() {
    cp_async_wait<kPending>();
    __syncthreads();
  }

  const Args& args_;
  Gather x_;
  Weights weights_;
};

}  // namespace tw
