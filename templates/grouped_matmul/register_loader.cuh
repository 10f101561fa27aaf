// Fills the stages of mma_sync_mainloop.cuh through registers, from rows and weights of any strides and
// alignment.
#pragma once

#include "gemm/loader/registers.cuh"
#include "grouped_matmul/interleaved_halves.cuh"

namespace tw {

template <class Args, class Stage, int kStages, int kThreads>
class GroupedRegisterLoader : public MultistageLoader<Stage, kStages> {
 public:
  __device__ explicit GroupedRegisterLoader(const Args& args) : args_(args) {}

  // A thread has one row of each pass, and sees the pass as that row repeated.
  __device__ void begin(const Work& work) {
    const TileRows rows(args_, work, args_.loader.x.by_slot);
    const bool along_k = args_.loader.x.col_bytes == Layout::kElementBytes;
    const int own_row = along_k ? threadIdx.x / Layout::kAtomChunks : threadIdx.x % kPassRows;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint8_t* row = row_address(args_.loader.x, rows.index(pass * kPassRows + own_row));
      x_[pass].begin({row, 0, args_.loader.x.col_bytes, rows_of(work) - pass * kPassRows, args_.k});
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) halves_[half].begin(global_half<Half>(args_, work, half));
  }

  __device__ void fetch(uint32_t, int part, int) {
    if (part != 0) return;
#pragma unroll
    for (auto& pass : x_) pass.load();
#pragma unroll
    for (auto& half : halves_) half.load();
  }

  __device__ void commit(uint32_t stage) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) x_[pass].store(stage + pass * sizeof(Pass));
#pragma unroll
    for (int half = 0; half < 2; ++half) halves_[half].store(stage + sizeof(A) + half * sizeof(Half));
  }

 private:
  using A = typename Stage::A;
  using Half = typename Stage::B::Half;
  using Layout = OperandLayout<A>;
  static constexpr int kPassRows = kThreads / Layout::kAtomChunks, kPasses = A::kRows / kPassRows;
  using Pass = OperandTile<SharedTile<typename A::Element, kPassRows, A::kCols, A::kSwizzleBytes>, Major::kK>;

  const Args& args_;
  RegisterTileCopy<Pass, kThreads> x_[kPasses];
  RegisterTileCopy<Half, kThreads> halves_[2];
};

}  // namespace tw
