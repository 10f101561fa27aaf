// The scales of a warp's fragment of 16 rows, of which a lane has two, and two in every eight columns. If
// kSwapped, the fragment holds the transpose of the result. Rows and columns past the edge use the last
// one's.
#pragma once

#include "gemm/epilogue/columns.cuh"
#include "gemm/product/scales.cuh"
#include "gemm/scheduler/work.cuh"
#include "include/float_pair.cuh"
#include "include/l2.cuh"

namespace tw {

template <class Args>
__device__ const uint8_t* scale_of_row(const Args& args, int row) {
  return args.product.scale_a.address + min(row, args.m - 1) * args.product.scale_a.row_bytes;
}

template <int kSharingCols, class Args>
__device__ const uint8_t* scale_of_col(const Args& args, int col) {
  return args.product.scale_b.address + min(col, args.n - 1) / kSharingCols * args.product.scale_b.row_bytes;
}

// Those of whole rows and columns do not change along K, and are applied at the end.
template <class Args, int kCols, bool kSwapped>
class LineScales {
 public:
  __device__ LineScales(const Args& args, const Work& work, int fragment_row) {
    const auto scale_of = [&](bool is_row, int line) {
      return load_scale(is_row != kSwapped ? scale_of_row(args, line) : scale_of_col<1>(args, line));
    };
    const int row = work.row + fragment_row + lane_index() / 4;
    rows_[0] = scale_of(true, row);
    rows_[1] = scale_of(true, row + 8);
    cols_.fetch([&](int col) { return __float_as_uint(scale_of(false, work.col + col)); });
  }

  __device__ void apply(float (&values)[kCols / 2]) const {
#pragma unroll
    for (int i = 0; i < kCols / 2; i += 4) {
      const float2 cols = cols_.pair_from(2 * i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        // A's scale comes first whether or not the tile is swapped, so that every variant rounds alike.
        const float row = rows_[j / 2], col = j % 2 ? cols.y : cols.x;
        values[i + j] = __fmul_rn(values[i + j] * (kSwapped ? col : row), kSwapped ? row : col);
      }
    }
  }

 private:
  float rows_[2];
  Columns<kCols> cols_;
};

// Those of one k-block: for each row of the result that the lane has, and each block of its columns. They are
// fetched a k-block ahead.
template <class Args, int kCols, bool kSwapped>
class BlockScales {
  static constexpr int kRows = kSwapped ? kCols / 4 : 2;
  static constexpr int kBlocks = kSwapped ? 1 : (kCols + kScaleBlock - 1) / kScaleBlock;

 public:
  struct Products {
    float scales[kBlocks][kRows];

    __device__ float of_value(int i) const {
      return kSwapped ? scales[0][i / 4 * 2 + i % 2] : scales[2 * i / kScaleBlock][i / 2 % 2];
    }

    // Scales values i and i + 1 of a k-block and adds them to their totals.
    __device__ void add_pair(float* totals, const float* partials, int i) const {
      add_scaled_pair(totals, partials, {of_value(i), of_value(i + 1)});
    }
  };

  __device__ BlockScales(const Args& args, const Work& work, int fragment_row) : args_(args) {
    const int first_row = work.row + fragment_row;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = kSwapped ? work.col + i / 2 * 8 + lane_index() % 4 * 2 + i % 2
                               : first_row + i * 8 + lane_index() / 4;
      a_sources_[i] = scale_of_row(args, row) + work.first_k_block * args.product.scale_a.col_bytes;
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int col = kSwapped ? first_row : work.col + i * kScaleBlock;
      b_sources_[i] =
          scale_of_col<kScaleBlock>(args, col) + work.first_k_block * args.product.scale_b.col_bytes;
    }
    fetch();
    // Unless they are contiguous along K, each of B's has a sector of its own, and DRAM takes longer than a
    // k-block.
    if (args.product.scale_b.col_bytes == sizeof(float)) return;
#pragma unroll 1
    for (int ahead = lane_index(); ahead + 1 < work.k_blocks; ahead += kWarpThreads) {
#pragma unroll
      for (const uint8_t* source : b_sources_) prefetch_l2(source + ahead * args.product.scale_b.col_bytes);
    }
  }

  __device__ void fetch() {
    fetch(a_, a_sources_, args_.product.scale_a.col_bytes);
    fetch(b_, b_sources_, args_.product.scale_b.col_bytes);
  }

  __device__ Products products() const {
    Products products;
#pragma unroll
    for (int i = 0; i < kBlocks * kRows; ++i)
      products.scales[i / kRows][i % kRows] = a_[i % kRows] * b_[i / kRows];
    return products;
  }

  // Applies whatever does not change along K.
  __device__ void finish(float (&)[kCols / 2], const Work&) const {}

 private:
  template <int kScales>
  static __device__ void fetch(float (&scales)[kScales], const uint8_t* (&sources)[kScales],
                               int64_t step_bytes) {
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      scales[i] = load_scale(sources[i]);
      sources[i] += step_bytes;
    }
  }

  const Args& args_;
  const uint8_t *a_sources_[kRows], *b_sources_[kBlocks];
  float a_[kRows], b_[kBlocks];
};

}  // namespace tw
