// Takes a grouped tile's sums out of TMEM, for SwiGLU so that a gate and its partner meet in one thread.
#pragma once

#include "gemm/tcgen05_products.cuh"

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
    const int pitch = args_.gated ? kHalfCols : kPassCols;
    const int half_distance = args_.gated ? kTileN / 2 : kHalfCols;
    uint32_t sums = 0;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const Work part = from_column(work, pass * pitch);
      consumer.begin(part);
      if (pass == 0) sums = consumer.await();

      float first[kHalfValues], second[kHalfValues];
      tmem_load_fragment(first, sums + pass * pitch);
      tmem_load_fragment(second, sums + pass * pitch + half_distance);
      tmem_wait_loads();
      fence_operand(first);
      fence_operand(second);
      if (pass == kPasses - 1) consumer.release();

      float strips[1][2 * kHalfValues];
#pragma unroll
      for (int i = 0; i < kHalfValues; ++i) {
        strips[0][i] = first[i];
        strips[0][kHalfValues + i] = second[i];
      }
      consumer.store(strips, part);
    }
  }

 private:
  const Args& args_;
};

}  // namespace tw
