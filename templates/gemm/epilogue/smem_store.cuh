// Writes a warp's accumulators out a staging tile at a time, regrouped through shared memory so that stores
// coalesce.
#pragma once

#include "gemm/epilogue/output.cuh"
#include "gemm/epilogue/staging.cuh"
#include "include/shared_access.cuh"

namespace tw {

template <class Args>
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
#pragma unroll 1
    for (int index = 0; index < kStagingTiles; ++index) {
      const int row = work.row + product.row() + index / kAcross * StagingTile::kRows;
      const int col = work.col + product.col() + index % kAcross * StagingTile::kCols;
      if (!output_.holds(row, col)) continue;
#pragma unroll
      for (int each = 0; each < kStagingTiles; ++each) {
        if (each == index)
          product.write(staging, each / kAcross * StagingTile::kRows, each % kAcross * StagingTile::kCols);
      }
      __syncwarp();
      send(staging, work, row, col);
      __syncwarp();
    }
  }

 private:
  static constexpr int kValues = 8;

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
      float values[kValues];
      if (vectors) {
        load_shared(values[0], values[1], values[2], values[3], staging.address(own_row, own_col));
        load_shared(values[4], values[5], values[6], values[7], staging.address(own_row, own_col + 4));
      } else {
#pragma unroll
        for (int i = 0; i < kValues; ++i) load_shared(values[i], staging.address(own_row + i, own_col));
      }
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] += bias[i];
      activate(values, args_.epilogue.activation);

      if (!output_.holds(row + own_row, col + own_col)) continue;
      uint8_t* const address = output_.address(work, row + own_row, col + own_col);
      if (vectors) {
        store_row(address, values);
      } else {
        store_column(address, values, args_.m - (row + own_row));
      }
    }
  }

  __device__ void store_row(uint8_t* address, const float (&values)[kValues]) const {
    if (args_.epilogue.out.type == FloatType::kFloat32) {
      reinterpret_cast<float4*>(address)[0] = {values[0], values[1], values[2], values[3]};
      reinterpret_cast<float4*>(address)[1] = {values[4], values[5], values[6], values[7]};
    } else {
      *reinterpret_cast<uint4*>(address) = {
          output_.pack(values[0], values[1]), output_.pack(values[2], values[3]),
          output_.pack(values[4], values[5]), output_.pack(values[6], values[7])};
    }
  }

  __device__ void store_column(uint8_t* address, const float (&values)[kValues], int rows) const {
#pragma unroll
    for (int i = 0; i < kValues && i < rows; ++i, address += args_.epilogue.out.row_bytes) {
      if (args_.epilogue.out.type == FloatType::kFloat32) {
        *reinterpret_cast<float*>(address) = values[i];
      } else {
        *reinterpret_cast<uint16_t*>(address) = output_.pack(values[i], 0.0f);
      }
    }
  }

  const Args& args_;
  const Output<Args> output_;
};

}  // namespace tw
