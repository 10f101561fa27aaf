// Fills the stages of mma_sync_mainloop.cuh by cp.async: windows from wherever their pixels are, and dense
// filters.
#pragma once

#include "conv2d/window.cuh"
#include "gemm/loader/cp_async.cuh"

namespace tw {

// One thread's share: the same piece of several windows. A piece is one chunk, so a k-block may span many
// taps. Places in x are counted in chunks, modulo 2^32: one in the padding may wrap, but is never read.
template <class Args, class Operand, int kThreads>
class WindowGather {
  using Layout = OperandLayout<Operand>;
  static constexpr int kPassRows = kThreads / Layout::kAtomChunks;
  static_assert(Operand::kKMajor && Operand::kAtoms == 1);

 public:
  static constexpr int kCopies = Operand::kRows / kPassRows;

  __device__ explicit WindowGather(const Args& args) : args_(args) {}

  __device__ void begin(const Work& work) {
    piece_ = work.first_k_block * Layout::kAtomChunks + chunk();
    end_ = min(args_.k / Layout::kChunkElements, work.end_k_block() * Layout::kAtomChunks);
#pragma unroll
    for (int pass = 0; pass < kCopies; ++pass) {
      const int row = work.row + pass * kPassRows + own_row();
      const Window window = Window::of_row(args_.loader.window, row);
      const uint32_t image = window.image, h = window.h, w = window.w;
      // From this far above the image, no tap reaches it.
      windows_[pass] = {image * args_.loader.image_chunks + distance(h, w), row < args_.m ? h : 1u << 31, w};
    }
  }

  // Called for each pass in turn, k-block after k-block.
  __device__ void copy(uint32_t tile, int pass) {
    if (pass == 0) next_piece();
    const Place& window = windows_[pass];
    const bool inside =
        window.h + tap_.h < args_.loader.image_size.y && window.w + tap_.w < args_.loader.image_size.x;
    cp_async_zfill(tile + target_ + Operand::offset(pass * kPassRows, 0),
                   args_.loader.x + uint64_t{window.chunks + tap_.chunks} * kChunkBytes, inside ? bytes_ : 0);
  }

 private:
  // Unsigned, so that one comparison tests both edges of the image.
  struct Place {
    uint32_t chunks, h, w;
  };

  static __device__ int own_row() { return threadIdx.x / Layout::kAtomChunks; }
  static __device__ int chunk() { return threadIdx.x % Layout::kAtomChunks; }

  __device__ uint32_t distance(uint32_t h, uint32_t w) const {
    return h * args_.loader.row_chunks + w * args_.loader.pixel_chunks;
  }

  __device__ void next_piece() {
    const Piece piece = Piece::numbered(args_.loader.window, piece_);
    const uint32_t h = static_cast<uint32_t>(piece.filter_row) * args_.loader.window.dilation.y;
    const uint32_t w = piece.filter_col * args_.loader.window.dilation.x;
    tap_ = {distance(h, w) + piece.in_tap, h, w};
    // What follows a tap's last channel may be a NaN, which the filter's zeros would not cancel.
    bytes_ = piece_ < end_ ? min(args_.loader.channel_bytes - piece.in_tap * kChunkBytes, kChunkBytes) : 0;
    piece_ += Layout::kAtomChunks;
  }

  const Args& args_;
  const uint32_t target_ = Layout::stored(own_row(), chunk() * Layout::kChunkElements);
  Place windows_[kCopies], tap_;
  int piece_, end_, bytes_;
};

template <class Args, class Stage, int kStages, int kThreads>
class GatherLoader : public CpAsyncGroups<Stage, kStages> {
 public:
  __device__ explicit GatherLoader(const Args& args) : args_(args), windows_(args) {}

  __device__ void begin(const Work& work) {
    windows_.begin(work);
    filters_.begin(global_b<Stage::kTileK>(args_, work));
  }

  __device__ void fetch(uint32_t stage, int part, int parts) {
#pragma unroll
    for (int pass = 0; pass < Windows::kCopies; ++pass) {
      if (part == 0) windows_.copy(stage, pass);
    }
#pragma unroll
    for (int index = 0; index < Filters::kCopies; ++index) {
      if (part == parts - 1) filters_.copy(stage + sizeof(Stage::a), index);
    }
  }

 private:
  using Windows = WindowGather<Args, typename Stage::A, kThreads>;
  using Filters = AsyncTileCopy<typename Stage::B, kThreads>;

  const Args& args_;
  Windows windows_;
  Filters filters_;
};

}  // namespace tw
