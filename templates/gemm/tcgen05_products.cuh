// The two ways in which a consumer warp gets a tile's sums. Each gives the epilogue kPassCols columns at a
// time, as a narrower tile, so its code exists once and is short.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "mma/tcgen05.cuh"

namespace tw {

__device__ inline Work from_column(Work work, int col) {
  work.col += col;
  return work;
}

struct NoScales {
  template <class Args>
  __device__ NoScales(const Args&, const Work&, int) {}

  template <int kValues>
  __device__ void apply(float (&)[kValues]) const {}
};

// Tensor cores keep the whole sum, in float32 even for fp8.
template <class Args, int kTileN, int kPassCols, class Scales = NoScales>
class WholeProduct {
 public:
  static constexpr bool kPromotes = false, kNeedsRegisters = kPassCols > 128;

  __device__ explicit WholeProduct(const Args& args) : args_(args) {}

  template <class Consumer>
  __device__ void deliver(Consumer& consumer, const Work& work) const {
    uint32_t sums = 0;
#pragma unroll 1
    for (int col = 0; col < kTileN; col += kPassCols) {
      const Work part = from_column(work, col);
      consumer.begin(part);
      const Scales scales(args_, part, consumer.row());
      if (col == 0) sums = consumer.await();

      float strips[1][kPassCols / 2];
      tmem_load_fragment(strips[0], sums + col);
      tmem_wait_loads();
      fence_operand(strips[0]);
      if (col + kPassCols == kTileN) consumer.release();
      scales.apply(strips[0]);
      consumer.store(strips, part);
    }
  }

 private:
  const Args& args_;
};

// Tensor cores apply only scales that are powers of two. So each step is summed alone, then scaled and added
// in registers while they sum the next. It leaves TMEM kLoadCols at a time, one load ahead of the additions.
template <class Args, int kTileN, int kPassCols, int kLoadCols, class Scales>
class PromotedTmemProduct {
  static constexpr int kValues = kTileN / 2, kPassValues = kPassCols / 2, kLoadValues = kLoadCols / 2;
  static constexpr int kLoads = kTileN / kLoadCols;

 public:
  static constexpr bool kPromotes = true, kNeedsRegisters = kTileN > 128;

  __device__ explicit PromotedTmemProduct(const Args& args) : args_(args) {}

  template <class Consumer>
  __device__ void deliver(Consumer& consumer, const Work& work) const {
    Scales next_scales(args_, work, consumer.row());
    float totals[kValues] = {};
#pragma unroll 1
    for (int left = work.steps; left != 0; --left) {
      const auto scales = next_scales.products();
      if (left > 1) next_scales.fetch();
      add_step(totals, consumer, scales);
    }

    // Registers cannot be indexed, so each pass has a branch that gathers its values.
#pragma unroll 1
    for (int col = 0; col < kTileN; col += kPassCols) {
      float strips[1][kPassValues];
#pragma unroll
      for (int known = 0; known < kTileN; known += kPassCols) {
        if (known != col) continue;
#pragma unroll
        for (int i = 0; i < kPassValues; ++i) strips[0][i] = totals[known / 2 + i];
      }
      const Work part = from_column(work, col);
      consumer.begin(part);
      consumer.store(strips, part);
    }
  }

 private:
  template <class Consumer>
  static __device__ void add_step(float (&totals)[kValues], Consumer& consumer,
                                  const typename Scales::Products& scales) {
    const uint32_t sums = consumer.await();
    float partials[2][kLoadValues];
    tmem_load_fragment(partials[0], sums);
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      tmem_wait_loads();
      fence_operand(partials[load % 2]);
      if (load + 1 < kLoads) {
        tmem_load_fragment(partials[(load + 1) % 2], sums + (load + 1) * kLoadCols);
      } else {
        consumer.release();
      }
#pragma unroll
      for (int i = 0; i < kLoadValues; ++i) {
        const int value = load * kLoadValues + i;
        totals[value] += partials[load % 2][i] * scales.of_value(value);
      }
    }
  }

  const Args& args_;
};

}  // namespace tw
