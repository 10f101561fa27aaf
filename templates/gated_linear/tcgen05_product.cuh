// Takes an accumulator out of TMEM so that each gate value and its up value meet in one thread.
#pragma once

#include "gemm/tcgen05_mainloop.cuh"

namespace tw {

// To the epilogue each pass is a narrower tile, with halves of its own.
template <class Args, int kTileN, int kPassCols>
class GatedTmemProduct {
  static constexpr int kHalfCols = kPassCols / 2, kHalfValues = kHalfCols / 2;

 public:
  static constexpr bool kPromotes = false, kNeedsRegisters = false;

  __device__ explicit GatedTmemProduct(const Args&) {}

  template <class Consumer>
  __device__ void deliver(Consumer& consumer, const Work& work) const {
    const uint32_t acc = consumer.wait();
#pragma unroll 1
    for (int col = 0; col < kTileN / 2; col += kHalfCols) {
      float gates[kHalfValues], ups[kHalfValues];
      tmem_load_fragment(gates, acc + col);
      tmem_load_fragment(ups, acc + col + kTileN / 2);
      tmem_wait_loads();
      fence_operand(gates);
      fence_operand(ups);
      if (col + kHalfCols == kTileN / 2) consumer.release();

      float fragments[1][2 * kHalfValues];
#pragma unroll
      for (int i = 0; i < kHalfValues; ++i)
        fragments[0][i] = gates[i], fragments[0][kHalfValues + i] = ups[i];
      consumer.store(fragments, from_column(work, col));
    }
  }
};

}  // namespace tw
