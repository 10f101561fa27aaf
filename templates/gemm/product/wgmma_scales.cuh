// The scales of an fp8 GEMM, as a consumer warp of wgmma_mainloop.cuh needs them.
#pragma once

#include "gemm/epilogue/columns.cuh"
#include "gemm/product/scales.cuh"
#include "gemm/scheduler/work.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// The scales of one k-block for the two rows that a lane has of each fragment. They are fetched a k-block
// ahead. Rows and columns past the edge borrow the last one's.
template <class Args, int kFragments>
class KBlockScales {
 public:
  __device__ KBlockScales(const Args& args, const Work& work, int first_row) : args_(args) {
    const int lane_row =
        work.row + first_row + warp_index() % kWarpgroupWarps * kFragmentRows + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int row = min(lane_row + i / 2 * kWgmmaM + i % 2 * 8, args.m - 1);
      a_sources_[i] = args.product.scale_a.address + row * args.product.scale_a.row_bytes +
                      work.first_k_block * args.product.scale_a.col_bytes;
    }
    const int block = min(work.col, args.n - 1) / kScaleBlock;
    b_source_ = args.product.scale_b.address + block * args.product.scale_b.row_bytes +
                work.first_k_block * args.product.scale_b.col_bytes;
    fetch();
  }

  __device__ void fetch() {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      a_[i] = load_scale(a_sources_[i]);
      a_sources_[i] += args_.product.scale_a.col_bytes;
    }
    if (args_.product.blockwise) b_ = load_scale(b_source_);
    b_source_ += args_.product.scale_b.col_bytes;
  }

  __device__ float of_row(int i) const { return a_[i] * b_; }

 private:
  const Args& args_;
  const uint8_t *a_sources_[2 * kFragments], *b_source_;
  float a_[2 * kFragments], b_ = 1.0f;
};

// Scales for single columns do not change along K, so they are applied once, at the end.
template <class Args, int kTileN>
class ColumnScales {
 public:
  __device__ ColumnScales(const Args& args, const Work& work) {
    scales_.fetch([&](int col) {
      col = min(work.col + col, args.n - 1);
      return __float_as_uint(args.product.blockwise ? 1.0f
                                                    : load_scale(args.product.scale_b.address +
                                                                 col * args.product.scale_b.row_bytes));
    });
  }

  template <int kFragments>
  __device__ void apply(float (&acc)[kFragments][kTileN / 2]) const {
#pragma unroll
    for (int i = 0; i < kTileN / 2; i += 4) {
      const float2 scale = scales_.pair_from(2 * i);
#pragma unroll
      for (auto& fragment : acc) {
#pragma unroll
        for (int j = 0; j < 4; ++j) fragment[i + j] *= j % 2 ? scale.y : scale.x;
      }
    }
  }

 private:
  Columns<kTileN> scales_;
};

}  // namespace tw
