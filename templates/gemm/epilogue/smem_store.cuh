// Writes a warp's accumulators out a staging tile at a time, regrouped through shared memory so that stores
// coalesce.
#pragma once

#include "gemm/epilogue/output.cuh"
#include "gemm/epilogue/staging.cuh"
#include "include/shared_access.cuh"

namespace tw {

// If kGated, the right half of each staging tile multiplies the activation of the left: see
// gemm/interleaved_halves.cuh. An op that takes no residual leaves out that code, whose registers it may
// need.
template <class Args, bool kGated = false, bool kTakesResidual = !kGated>
class StagedEpilogue {
 public:
  static constexpr int kWarpBytes = StagingTile::kBytes;

  __device__ explicit StagedEpilogue(const Args& args) : args_(args), output_(args) {}

  // Registers cannot be indexed, so only the writing of a staging tile is unrolled. The rest exists once.
  template <class Product>
  __device__ void store(uint32_t scratch, const Product& product, const Work& work) const {
    constexpr int kAcross = Product::kCols / StagingTile::kCols,
                  kStagingTiles = Product::kRows / StagingTile::kRows * kAcross;
    const StagingTile staging{scratch};
    if (kTakesResidual && output_.has_residual()) {
#pragma unroll 1
      for (int row = lane_index(); row < Product::kRows; row += kWarpThreads)
        output_.prefetch_residual(work, work.row + product.row() + row, work.col + product.col(),
                                  Product::kCols);
    }
#pragma unroll 1
    for (int index = 0; index < kStagingTiles; ++index) {
      const int row = work.row + product.row() + index / kAcross * StagingTile::kRows;
      const int col = work.col + (product.col() + index % kAcross * StagingTile::kCols) / (kGated ? 2 : 1);
      if (!output_.holds(row, col)) continue;
#pragma unroll
      for (int each = 0; each < kStagingTiles; ++each) {
        if (each == index)
          product.write(staging, each / kAcross * StagingTile::kRows, each % kAcross * StagingTile::kCols);
      }
      __syncwarp();
      if constexpr (kGated) {
        send_gated(staging, work, row, col);
      } else {
        send(staging, work, row, col);
      }
      __syncwarp();
    }
  }

 private:
  static constexpr int kValues = kRowVector;

  static __device__ void read_row(float (&values)[kValues], StagingTile staging, int row, int col) {
    load_shared(values[0], values[1], values[2], values[3], staging.address(row, col));
    load_shared(values[4], values[5], values[6], values[7], staging.address(row, col + 4));
  }

  // A lane takes eight neighbours in a row of each half.
  __device__ void send_gated(StagingTile staging, const Work& work, int row, int col) const {
    const int own_row = lane_index() / 2, own_col = lane_index() % 2 * kValues;
    float gates[kValues], ups[kValues];
    read_row(gates, staging, own_row, own_col);
    read_row(ups, staging, own_row, own_col + StagingTile::kCols / 2);
    activate(gates, args_.epilogue.activation);
    multiply_gate(gates, ups);
    output_.store_row(gates, work, row + own_row, col + own_col);
  }

  // A lane takes eight neighbours in a row if they make aligned vectors, and else eight rows of one column.
  __device__ void send(StagingTile staging, const Work& work, int row, int col) const {
    const bool vectors = args_.epilogue.has_vectors && col + StagingTile::kCols <= args_.n;
    const int own_col = vectors ? lane_index() % 4 * kValues : lane_index();
    float bias[kValues] = {};
    if (args_.epilogue.bias.address) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) bias[i] = output_.bias(col + own_col + (vectors ? i : 0));
    }

#pragma unroll 1
    for (int first_row = 0; first_row < StagingTile::kRows; first_row += kValues) {
      const int own_row = first_row + (vectors ? lane_index() / 4 : 0);
      const bool whole_residual = kTakesResidual && vectors && args_.epilogue.residual_has_vectors;
      const uint4 residual =
          whole_residual ? output_.fetch_residual_vector(work, row + own_row, col + own_col) : uint4{};
      float values[kValues];
      if (vectors) {
        read_row(values, staging, own_row, own_col);
      } else {
#pragma unroll
        for (int i = 0; i < kValues; ++i) load_shared(values[i], staging.address(own_row + i, own_col));
      }
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = __fadd_rn(values[i], bias[i]);
      activate(values, args_.epilogue.activation);

      if (!output_.holds(row + own_row, col + own_col)) continue;
      if (whole_residual) {
        output_.add_residual_pairs(values, {residual.x, residual.y, residual.z, residual.w});
      } else if (kTakesResidual && vectors) {
        output_.template apply_residual<AlongRow>(values, work, row + own_row, col + own_col);
      } else if (kTakesResidual) {
        output_.template apply_residual<DownColumn>(values, work, row + own_row, col + own_col);
      }
      if (vectors) {
        output_.store_vector(output_.address(work, row + own_row, col + own_col), values);
      } else {
        output_.template store<DownColumn>(values, work, row + own_row, col + own_col);
      }
    }
  }

  const Args& args_;
  const Output<Args> output_;
};

}  // namespace tw
