// The scales of fp8 experts. A k-block's sums take the product of two: that of their row of x, wherever it
// was gathered from, and that of their half of the tile's weights. Scales for whole rows of the weights do
// not change along K, and are applied at the end. Every kernel does so in this order, and so rounds alike.
#pragma once

#include "gemm/epilogue/columns.cuh"
#include "gemm/product/scales.cuh"
#include "grouped_matmul/rows.cuh"
#include "include/float_pair.cuh"

namespace tw {

// Of column `col` of that half of the tile. Columns past the edge use the last one's.
template <class Args>
__device__ const uint8_t* weight_scale(const Args& args, const Work& work, int half, int col) {
  const auto& scales = args.product.weight_scales;
  const int in_result = min(work.col + half * args.product.half_distance + col, args.n - 1);
  return scales.address + expert_of(work) * scales.inner_bytes + half * scales.outer_bytes +
         in_result * scales.row_bytes;
}

// For the kTokens rows of x and the kHalves halves that a lane has. A weight's scale comes from DRAM, which
// takes longer than a k-block. So the lanes that have the same tokens share a window of k-blocks, one each,
// and load the next window while they pass this one's round. If kSwapped, tokens are the MMAs' columns.
template <class Args, int kTokens, int kHalves, bool kSwapped>
class ScaleWindow {
  static constexpr int kWindow = kSwapped ? 8 : 4;

 public:
  using Scales = float[kHalves][kTokens];

  __device__ explicit ScaleWindow(const Args& args) : args_(args) {}

  // `token_of(i)` is the lane's i-th row of the tile.
  template <class TokenOf>
  __device__ void begin(const Work& work, int first_half, TokenOf token_of) {
    const TileRows rows(args_, work, args_.product.x_scales.by_slot);
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      x_starts_[i] = row_offset(args_.product.x_scales, rows.index(token_of(i))) / sizeof(float);
#pragma unroll
    for (int i = 0; i < kHalves; ++i) weight_starts_[i] = weight_scale(args_, work, first_half + i, 0);
    own_k_block_ = work.first_k_block + (kSwapped ? lane_index() / 4 : lane_index() % 4);
    turn_ = 0;
    fetch();
  }

  // Called by the whole warp, for each k-block in turn.
  __device__ void next(Scales& scales) {
    if (turn_ == 0) {
#pragma unroll
      for (int i = 0; i < kHalves * kTokens; ++i) held_[i] = x_[i % kTokens] * weights_[i / kTokens];
      fetch();
    }
    const int holder = kSwapped ? turn_ * 4 + lane_index() % 4 : lane_index() / 4 * 4 + turn_;
#pragma unroll
    for (int i = 0; i < kHalves * kTokens; ++i)
      scales[i / kTokens][i % kTokens] = __shfl_sync(~0u, held_[i], holder);
    turn_ = (turn_ + 1) % kWindow;
  }

 private:
  __device__ void fetch() {
    const uint32_t k_block = min(own_k_block_, args_.product.last_scale);
    own_k_block_ += kWindow;
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      x_[i] = reinterpret_cast<const float*>(args_.product.x_scales.address)[x_starts_[i] + k_block];
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      const uint8_t* const scale = weight_starts_[i] + k_block * args_.product.weight_scales.col_bytes;
      weights_[i] = args_.product.blockwise ? load_scale(scale) : 1.0f;
    }
  }

  const Args& args_;
  uint32_t x_starts_[kTokens], turn_;
  const uint8_t* weight_starts_[kHalves];
  int own_k_block_;
  float x_[kTokens], weights_[kHalves], held_[kHalves * kTokens];
};

// Of a warp's fragment of 16 rows and kCols columns, on wgmma or tcgen05. Its methods are BlockScales's.
template <class Args, int kCols, int kHalfCols, bool kSwapped>
class ExpertScales {
  static constexpr int kValues = kCols / 2;
  using Window = ScaleWindow<Args, kSwapped ? kCols / 4 : 2, kSwapped ? 1 : 2, kSwapped>;

 public:
  struct Products {
    typename Window::Scales scales;

    __device__ float of_value(int i) const {
      return kSwapped ? scales[0][i / 4 * 2 + i % 2] : scales[2 * i / kHalfCols][i / 2 % 2];
    }

    __device__ void add_pair(float* totals, const float* partials, int i) const {
      add_scaled_pair(totals, partials, {of_value(i), of_value(i + 1)});
    }
  };

  __device__ ExpertScales(const Args& args, const Work& work, int fragment_row)
      : args_(args), fragment_row_(fragment_row), window_(args) {
    window_.begin(work, kSwapped ? fragment_row / kHalfCols : 0, [&](int i) {
      return kSwapped ? i / 2 * 8 + lane_index() % 4 * 2 + i % 2 : fragment_row + i * 8 + lane_index() / 4;
    });
  }

  __device__ Products products() {
    Products products;
    window_.next(products.scales);
    return products;
  }

  __device__ void fetch() const {}

  __device__ void finish(float (&totals)[kValues], const Work& work) const {
    if (args_.product.blockwise) return;
    const auto scale_of = [&](int weight) {
      return load_scale(weight_scale(args_, work, weight / kHalfCols, weight % kHalfCols));
    };
    if constexpr (kSwapped) {
      const int weight = fragment_row_ + lane_index() / 4;
      const float scales[] = {scale_of(weight), scale_of(weight + 8)};
#pragma unroll
      for (int i = 0; i < kValues; ++i) totals[i] = __fmul_rn(totals[i], scales[i / 2 % 2]);
    } else {
      Columns<kCols> scales;
      scales.fetch([&](int col) { return __float_as_uint(scale_of(col)); });
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const float2 pair = scales.pair_from(2 * i);
#pragma unroll
        for (int j = 0; j < 4; ++j) totals[i + j] = __fmul_rn(totals[i + j], j % 2 ? pair.y : pair.x);
      }
    }
  }

 private:
  const Args& args_;
  const int fragment_row_;
  Window window_;
};

}  // namespace tw
