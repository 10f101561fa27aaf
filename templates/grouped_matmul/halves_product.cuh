// Takes a grouped tile's accumulator out of TMEM, for SwiGLU so that a gate value and its up value meet in
// one thread.
#pragma once

#include "gemm/tcgen05_mainloop.cuh"

namespace tw {

// To the epilogue each pass is a narrower tile, with halves of its own.
template <class Args, int kTileN, int kPassCols>
class HalvesProduct {
  static constexpr int kHalfCols = kPassCols / 2, kHalfValues = kHalfCols / 2;

 public:
  static constexpr bool kPromotes = false, kNeedsRegisters = false;

  __device__ explicit HalvesProduct(const Args& args) : args_(args) {}

  template <class Consumer>
  __device__ void deliver(Consumer& consumer, const Work& work) const {
    constexpr int kPasses = kTileN / kPassCols;
    const int pitch = args_.epilogue.gated ? kHalfCols : kPassCols;
    const int half_distance = args_.epilogue.gated ? kTileN / 2 : kHalfCols;
    uint32_t sums = 0;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const Work narrow = from_column(work, pass * pitch);
      consumer.begin(narrow);
      if (pass == 0) sums = consumer.wait();

      float first[kHalfValues], second[kHalfValues];
      tmem_load_fragment(first, sums + pass * pitch);
      tmem_load_fragment(second, sums + pass * pitch + half_distance);
      tmem_wait_loads();
      fence_operand(first);
      fence_operand(second);
      if (pass == kPasses - 1) consumer.release();

      float fragments[1][2 * kHalfValues];
#pragma unroll
      for (int i = 0; i < kHalfValues; ++i) {
        fragments[0][i] = first[i];
        fragments[0][kHalfValues + i] = second[i];
      }
      consumer.store(fragments, narrow);
    }
  }

 private:
  const Args& args_;
};

}  // namespace tw
