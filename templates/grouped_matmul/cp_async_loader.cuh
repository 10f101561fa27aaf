// Fills the stages of mma_sync_mainloop.cuh by cp.async: gathered rows of x, and an expert's weights.
#pragma once

#include "gemm/loader/cp_async.cuh"
#include "grouped_matmul/halves_copy.cuh"
#include "grouped_matmul/row_gather.cuh"

namespace tw {

template <class Args, class Stage, int kStages, int kThreads>
class GroupedAsyncCopyLoader : public CpAsyncGroups<Stage, kStages> {
 public:
  __device__ explicit GroupedAsyncCopyLoader(const Args& args) : args_(args) {}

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

 private:
  using Weights = HalvesCopy<typename Stage::B::Half, kThreads>;
  using Gather = RowGather<typename Stage::A, kThreads>;

  const Args& args_;
  Gather x_;
  Weights weights_;
};

}  // namespace tw
