// Writes a warp's accumulators wherever their rows belong, a staging tile at a time. A staging tile holds the
// same columns of both halves of the tile: see interleaved_halves.cuh.
#pragma once

#include "gemm/epilogue/staging.cuh"
#include "grouped_matmul/result.cuh"
#include "include/shared_access.cuh"

namespace tw {

// Only if kMayAlternate can the halves be neighbours whose columns are gate and up by turns.
template <class Args, class Element, bool kMayAlternate = false>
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
      const int in_half = (product.col() + index % kAcross * StagingTile::kCols) / 2;
      const int col = work.col + (alternates() ? (in_half + lane_index() % 2 * args_.loader.half_distance) / 2
                                               : in_half + own_col());
      if (has_row) send(staging, work, row_address(args_.epilogue.out, in_result), col, weight);
      __syncwarp();
    }
  }

 private:
  __device__ bool alternates() const { return kMayAlternate && args_.epilogue.alternates; }

  // A lane takes one vector of each half; or if their columns alternate, all of one half.
  static __device__ int own_row() { return lane_index() / 2; }
  static __device__ int own_col() { return lane_index() % 2 * kVector; }

  // An odd lane takes each two chunks in reverse, or it would meet its neighbours in their banks.
  static __device__ void read_alternate(float (&values)[kVector], StagingTile staging, int half) {
    const int reverse = lane_index() % 2 * 2;
    float loaded[kVector];
#pragma unroll
    for (int i = 0; i < kVector; i += 2) {
      float chunk[4];
      load_shared(chunk[0], chunk[1], chunk[2], chunk[3],
                  staging.address(own_row(), 2 * (own_col() + (i ^ reverse))));
      loaded[i] = half ? chunk[1] : chunk[0];
      loaded[i + 1] = half ? chunk[3] : chunk[2];
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = reverse ? loaded[i ^ 2] : loaded[i];
  }

  static __device__ void read(float (&values)[kVector], StagingTile staging, int half) {
#pragma unroll
    for (int i = 0; i < kVector; i += 4) {
      load_shared(values[i], values[i + 1], values[i + 2], values[i + 3],
                  staging.address(own_row(), half * StagingTile::kCols / 2 + own_col() + i));
    }
  }

  __device__ void send(StagingTile staging, const Work& work, uint8_t* row, int col, uint32_t weight) const {
    float gates[kVector] = {};
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      float values[kVector];
      if (alternates()) {
        read_alternate(values, staging, half);
      } else {
        read(values, staging, half);
      }
      if (args_.epilogue.bias.address) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          const uint32_t bits = bias_bits(args_, work, col + i, args_.epilogue.gated && half);
          values[i] += widen_float_bits(bits, args_.epilogue.bias.type);
        }
      }
      if (args_.epilogue.is_swiglu) {
        float up[kVector];
        read(up, staging, half = 1);
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = swiglu(values[i], up[i]);
      } else if (args_.epilogue.gated) {
        if (half == 0) {
#pragma unroll
          for (int i = 0; i < kVector; ++i) gates[i] = values[i];
          continue;
        }
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = glu(args_.epilogue.glu, gates[i], values[i]);
      } else if (args_.epilogue.weights.address) {
#pragma unroll
        for (float& value : values) value *= row_scale(args_, weight);
      }
      store_vector(args_.epilogue, args_.n, row, col, pack_vector<Element>(args_, values));
      col += args_.loader.half_distance;
    }
  }

  const Args& args_;
};

}  // namespace tw
