// Writes a warp's sums wherever their rows belong, a patch at a time. A patch holds the same columns of
// both halves of the tile: see paired_halves.cuh.
#pragma once

#include "gemm/epilogue/staging.cuh"
#include "grouped_matmul/result.cuh"
#include "include/shared_access.cuh"

namespace tw {

template <class Args, class Element>
class PairedPatchEpilogue {
 public:
  static constexpr int kWarpBytes = Patch::kBytes;

  __device__ explicit PairedPatchEpilogue(const Args& args) : args_(args) {}

  // Registers cannot be indexed, so only the writing of a patch is unrolled. The rest exists once.
  template <class Math>
  __device__ void store(uint32_t scratch, const Math& math, const Work& work) const {
    constexpr int kAcross = Math::kCols / Patch::kCols, kPatches = Math::kRows / Patch::kRows * kAcross;
    const Patch patch{scratch};
    const Rows rows = out_rows(args_);
#pragma unroll 1
    for (int index = 0; index < kPatches; ++index) {
      const int first_row = math.row() + index / kAcross * Patch::kRows;
      if (first_row >= rows_of(work)) return;
      const bool has_row = first_row + own_row() < rows_of(work);
      const int slot = has_row ? rows.slot_at(work.row + first_row + own_row()) : 0;
#pragma unroll
      for (int each = 0; each < kPatches; ++each) {
        if (each == index) math.write(patch, each / kAcross * Patch::kRows, each % kAcross * Patch::kCols);
      }
      __syncwarp();
      const int col = work.col + (math.col() + index % kAcross * Patch::kCols) / 2 + own_col();
      if (has_row) send(patch, work, args_.out + rows.offset(slot), col);
      __syncwarp();
    }
  }

 private:
  // A lane takes one vector of each half.
  static __device__ int own_row() { return lane_index() / 2; }
  static __device__ int own_col() { return lane_index() % 2 * kVector; }

  static __device__ void read(float (&values)[kVector], Patch patch, int half) {
#pragma unroll
    for (int i = 0; i < kVector; i += 4) {
      load_shared(values[i], values[i + 1], values[i + 2], values[i + 3],
                  patch.address(own_row(), half * Patch::kCols / 2 + own_col() + i));
    }
  }

  __device__ void send(Patch patch, const Work& work, uint8_t* row, int col) const {
#pragma unroll 1
    for (int half = 0; half < (args_.gated ? 1 : 2); ++half, col += args_.half_distance) {
      float values[kVector];
      read(values, patch, half);
      if (args_.gated) {
        float up[kVector];
        read(up, patch, 1);
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = swiglu(values[i], up[i]);
      } else if (args_.bias) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          values[i] += widen_float_bits(bias_bits(args_, work, col + i), args_.bias_type);
        }
      }
      store_vector(args_, row, col, pack_vector<Element>(values));
    }
  }

  const Args& args_;
};

}  // namespace tw
