// True float32: a warp's tile on the ordinary FMA units, as 4 x 8 lanes that each hold a small tile of
// results.
#pragma once

#include "gemm/epilogue/staging.cuh"
#include "gemm/product/warp_tile.cuh"
#include "gemm/scheduler/work.cuh"
#include "include/operand_layout.cuh"
#include "include/shared_access.cuh"

namespace tw {

constexpr int kFmaSliceK = 4;

// A lane's kValues of M or N, four of K deep. Either way that the operand lies, it reads 16 bytes at a time,
// and the kLanes lanes that differ read adjacent rows or chunks; the others share a broadcast.
template <class Operand, int kLanes, int kValues>
class FmaReader {
  using Layout = OperandLayout<Operand>;

 public:
  static __device__ constexpr int mn(int lane, int value) {
    return Operand::kKMajor ? value * kLanes + lane : (value / 4 * kLanes + lane) * 4 + value % 4;
  }

  __device__ FmaReader(int first_mn, int lane) : own_(Layout::at(first_mn + mn(lane, 0), 0)) {}

  __device__ void read(float (&x)[kFmaSliceK][kValues], uint32_t tile, int slice) const {
    const auto address = [&](int value, int k) {
      return tile + Layout::moved(own_, Layout::at(mn(0, value), slice * kFmaSliceK + k));
    };
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if constexpr (Operand::kKMajor) {
        load_shared(x[0][i], x[1][i], x[2][i], x[3][i], address(i, 0));
      } else {
        const int k = i % 4, first = i - k;
        load_shared(x[k][first], x[k][first + 1], x[k][first + 2], x[k][first + 3], address(first, k));
      }
    }
  }

 private:
  const uint32_t own_;
};

template <class Stage, int kWarpsM, int kWarpsN>
class FmaProduct : public WarpTile<Stage, kWarpsM, kWarpsN> {
  using Tile = WarpTile<Stage, kWarpsM, kWarpsN>;
  static constexpr int kLanesM = 4, kLanesN = 8;
  static constexpr int kDown = Tile::kRows / kLanesM, kAcross = Tile::kCols / kLanesN;
  using ReaderA = FmaReader<typename Stage::A, kLanesM, kDown>;
  using ReaderB = FmaReader<typename Stage::B, kLanesN, kAcross>;

 public:
  static constexpr int kSlices = Stage::kTileK / kFmaSliceK;

  struct Fragments {
    float a[kFmaSliceK][kDown], b[kFmaSliceK][kAcross];
  };

  __device__ void begin(const Work&) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) acc_[i / kAcross][i % kAcross] = 0.0f;
  }

  __device__ void load(Fragments& fragments, uint32_t stage, int slice) const {
    a_.read(fragments.a, stage, slice);
    b_.read(fragments.b, stage + sizeof(Stage::a), slice);
  }

  // Back and forth along the rows, so that each FMA finds an operand of the last in the reuse cache.
  __device__ void multiply(const Fragments& fragments, int) {
#pragma unroll
    for (int k = 0; k < kFmaSliceK; ++k) {
#pragma unroll
      for (int turn = 0; turn < kDown * kAcross; ++turn) {
        const int i = turn / kAcross, j = i % 2 ? kAcross - 1 - turn % kAcross : turn % kAcross;
        acc_[i][j] = fmaf(fragments.a[k][i], fragments.b[k][j], acc_[i][j]);
      }
    }
  }

  __device__ void end(const Work&) {}

  // The staging tile at that row and column of the warp's tile. A lane holds 4 x 4 of it.
  __device__ void write(StagingTile staging, int row, int col) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* sums = &acc_[row / kLanesM + i][col / kLanesN];
      const auto address = [&](int j) {
        return staging.address(ReaderA::mn(lane_m(), i), ReaderB::mn(lane_n(), j));
      };
      if constexpr (Stage::B::kKMajor) {
#pragma unroll
        for (int j = 0; j < 4; ++j) store_shared(address(j), sums[j]);
      } else {
        store_shared(address(0), float4{sums[0], sums[1], sums[2], sums[3]});
      }
    }
  }

 private:
  static __device__ int lane_m() { return lane_index() / kLanesN; }
  static __device__ int lane_n() { return lane_index() % kLanesN; }

  const ReaderA a_{Tile::row(), lane_m()};
  const ReaderB b_{Tile::col(), lane_n()};
  float acc_[kDown][kAcross];
};

}  // namespace tw
