// Fills the stages of a pair of blocks that multiply together: each fetches its own windows, and half of the
// filters.
#pragma once

#include "conv2d/im2col_loader.cuh"
#include "gemm/loader/tma_2cta.cuh"

namespace tw {

template <class Args, class Stage>
class PairIm2colLoader : public PairTmaLoader<Args, Stage> {
 public:
  __device__ explicit PairIm2colLoader(const Args& args)
      : PairIm2colLoader::PairTmaLoader(args), args_(args) {}

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int step) const {
    const int col = work.col + cluster_rank() * Stage::B::kExtentMN;
    const StepBoxes boxes = StepBoxes::of<Stage>(args_, work.row, col, step);
    if (cluster_rank() == 0) full.arrive_and_expect_tx(2 * sizeof(Stage));
    tma_load_2cta(&stage.a, args_.a, boxes.window, boxes.tap, full);
    tma_load_2cta(&stage.b, args_.b, boxes.filters, full);
  }

 private:
  const Args& args_;
};

}  // namespace tw
