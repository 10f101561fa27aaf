// Fills a stage with one tap's channels: of a tile's windows by im2col TMA, and of its filters by tiled TMA.
#pragma once

#include "conv2d/window.cuh"
#include "gemm/loader/tma.cuh"
#include "include/tma_im2col.cuh"

namespace tw {

// Where a k-block's two boxes start. TMA itself walks on from the first window, along rows and through
// images, and fills the padding with zeros.
struct KBlockBoxes {
  Pixel window;
  Tap tap;
  TmaCoord filters;

  template <class Stage, class WindowArguments>
  static __device__ KBlockBoxes of(const WindowArguments& args, int row, int col, int k_block) {
    static_assert(Stage::A::kKMajor && Stage::B::kKMajor && Stage::A::kAtoms == 1);
    const Window first = Window::of_row(args, row);
    const Piece piece = Piece::numbered(args, k_block);
    const int channel = piece.in_tap * Stage::kTileK;
    const uint16_t across = piece.filter_col * args.dilation.x, down = piece.filter_row * args.dilation.y;
    return {{channel, first.w, first.h, first.image},
            {across, down},
            {channel, col, piece.filter_col, piece.filter_row}};
  }
};

template <class Args, class Stage>
class Im2colLoader : public TmaLoader<Args, Stage, ClusterShape<1, 1>> {
 public:
  __device__ explicit Im2colLoader(const Args& args) : Im2colLoader::TmaLoader(args), args_(args.loader) {}

  // Every tile of pixels reads the filters again, so they are not worth asking for early.
  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler) const {}

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) const {
    const KBlockBoxes boxes = KBlockBoxes::of<Stage>(args_.window, work.row, work.col, k_block);
    full.arrive_and_expect_tx(sizeof(Stage));
    tma_load(&stage.a, args_.a, boxes.window, boxes.tap, full);
    tma_load(&stage.b, args_.b, boxes.filters, full);
  }

 private:
  const decltype(Args::loader)& args_;
};

}  // namespace tw
