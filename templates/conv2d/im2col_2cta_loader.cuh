// Fills the stages for 2-CTA MMAs: each block of the two fetches its own windows, and half of the filters.
#pragma once

#include "conv2d/im2col_loader.cuh"
#include "gemm/loader/tma_2cta.cuh"

namespace tw {

template <class Args, class Stage>
class Im2col2CtaLoader : public Tma2CtaLoader<Args, Stage> {
 public:
  __device__ explicit Im2col2CtaLoader(const Args& args)
      : Im2col2CtaLoader::Tma2CtaLoader(args), args_(args.loader) {}

  // Every tile of pixels reads the filters again, so they are not worth asking for early.
  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler) const {}

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) const {
    const int col = work.col + cluster_rank() * Stage::B::kExtentMN;
    const KBlockBoxes boxes = KBlockBoxes::of<Stage>(args_.window, work.row, col, k_block);
    if (cluster_rank() == 0) full.arrive_and_expect_tx(2 * sizeof(Stage));
    tma_load_2cta(&stage.a, args_.a, boxes.window, boxes.tap, full);
    tma_load_2cta(&stage.b, args_.b, boxes.filters, full);
  }

 private:
  const decltype(Args::loader)& args_;
};

}  // namespace tw
