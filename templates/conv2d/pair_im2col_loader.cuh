// Fills the stages of a pair of blocks that multiply together: each fetches its own windows, and half of the
// filters.
#pragma once

#include "conv2d/im2col_loader.cuh"
#include "gemm/loader/tma_2cta.cuh"

__device__ inline void tma_load_for_leader(void* box, const TensorMap& map, Pixel at, Tap tap,
                                           Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.channel), "r"(at.w), "r"(at.h), "r"(at.image), "r"(peer_address(&full, 0)),
      "h"(tap.w), "h"(tap.h)
      : "memory");
}

template <class Args, class Stage>
class PairIm2colLoader : public PairTmaLoader<Args, Stage> {
 public:
  __device__ explicit PairIm2colLoader(const Args& args)
      : PairIm2colLoader::PairTmaLoader(args), args_(args) {}

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int step) const {
    const int col = work.col + cluster_rank() * Stage::B::kExtentMN;
    const StepBoxes boxes = StepBoxes::of<Stage>(args_, work.row, col, step);
    if (cluster_rank() == 0) full.arrive_expecting(2 * sizeof(Stage));
    tma_load_for_leader(&stage.a, args_.a, boxes.window, boxes.tap, full);
    tma_load_for_leader(&stage.b, args_.b, boxes.filters, full);
  }

 private:
  const Args& args_;
};
