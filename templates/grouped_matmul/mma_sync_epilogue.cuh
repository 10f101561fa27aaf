// Writes a warp's accumulators wherever their rows belong, a staging tile at a time. A staging tile holds the
// same columns of both halves of the tile: see interleaved_halves.cuh.
#pragma once

#include "gemm/epilogue/staging.cuh"
#include "grouped_matmul/result.cuh"
#include "include/shared_access.cuh"

namespace tw {

template <class Args, class Element>
class HalvesStagedEpilogue {
 public:
  static constexpr int kWarpBytes = StagingTile::kBytes;

  __device__ explicit HalvesStagedEpilogue(const Args& args) : args_(args) {}

  // Registers cannot be indexed, so only the writing of a staging tile is unrolled. The rest exists once.
  template <class Product>
  __device__ void store(uint32_t scratch, const Product& product, const Work& work) const {
    constexpr int kAcross = Product::kCols / StagingTile::kCols,
                  kStagingTiles = Product::kRows / StagingTile::kRows * kAcross;
    const StagingTile staging{scratch};
    const TileRows rows(args_, work, args_.epilogue.out.by_slot);
#pragma unroll 1
    for (int index = 0; index < kStagingTiles; ++index) {
      const int first_row = product.row() + index / kAcross * StagingTile::kRows;
      if (first_row >= rows_of(work)) return;
      const bool has_row = first_row + own_row() < rows_of(work);
      const int in_result = rows.index(first_row + own_row());
      const uint32_t weight = args_.epilogue.weights.address ? weight_bits(args_, in_result) : 0;
#pragma unroll
      for (int each = 0; each < kStagingTiles; ++each) {
        if (each == index)
          product.write(staging, each / kAcross * StagingTile::kRows, each % kAcross * StagingTile::kCols);
      }
      __syncwarp();
      const int col = work.col + (product.col() + index % kAcross * StagingTile::kCols) / 2 + own_col();
      if (has_row) send(staging, work, row_address(args_.epilogue.out, in_result), col, weight);
      __syncwarp();
    }
  }

 private:
  // A lane takes one vector of each half.
  static __device__ int own_row() { return lane_index() / 2; }
  static __device__ int own_col() { return lane_index() % 2 * kVector; }

  static __device__ void read(float (&values)[kVector], StagingTile staging, int half) {
#pragma unroll
    for (int i = 0; i < kVector; i += 4) {
      load_shared(values[i], values[i + 1], values[i + 2], values[i + 3],
                  staging.address(own_row(), half * StagingTile::kCols / 2 + own_col() + i));
    }
  }

  __device__ void send(StagingTile staging, const Work& work, uint8_t* row, int col, uint32_t weight) const {
#pragma unroll 1
    for (int half = 0; half < (args_.epilogue.gated ? 1 : 2); ++half, col += args_.loader.half_distance) {
      float values[kVector];
      read(values, staging, half);
      if (args_.epilogue.gated) {
        float up[kVector];
        read(up, staging, 1);
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = swiglu(values[i], up[i]);
      } else if (args_.epilogue.bias.address) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          values[i] += widen_float_bits(bias_bits(args_, work, col + i), args_.epilogue.bias.type);
        }
      }
      if (args_.epilogue.weights.address) {
#pragma unroll
        for (float& value : values) value *= row_scale(args_, weight);
      }
      store_vector(args_.epilogue, args_.n, row, col, pack_vector<Element>(values));
    }
  }

  const Args& args_;
};

}  // namespace tw
