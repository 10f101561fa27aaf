// A warp's tile of accumulators on mma.sync.
#pragma once

#include "gemm/epilogue/staging.cuh"
#include "gemm/product/warp_tile.cuh"
#include "gemm/scheduler/work.cuh"
#include "mma/mma_sync.cuh"

namespace tw {

template <class Mma, class Stage, int kWarpsM, int kWarpsN>
class MmaProduct : public WarpTile<Stage, kWarpsM, kWarpsN> {
  using Tile = WarpTile<Stage, kWarpsM, kWarpsN>;
  using ReaderA = FragmentReader<typename Stage::A, Side::kA>;
  using ReaderB = FragmentReader<typename Stage::B, Side::kB>;

 public:
  static constexpr int kDown = Tile::kRows / 16, kAcross = Tile::kCols / 8;
  static constexpr int kSlices = Stage::kTileK / ReaderA::kSliceK;

  struct Fragments {
    uint32_t a[kDown][4], b[kAcross / 2][4];
  };

  __device__ void begin(const Work&) { clear(acc_); }

  __device__ void load(Fragments& fragments, uint32_t stage, int slice) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) a_.read(fragments.a[i], stage, 16 * i, slice);
#pragma unroll
    for (int j = 0; j < kAcross / 2; ++j) b_.read(fragments.b[j], stage + sizeof(Stage::a), 16 * j, slice);
  }

  __device__ void multiply(const Fragments& fragments, int) { accumulate(acc_, fragments); }

  __device__ void end(const Work&) {}

  // The staging tile at that row and column of the warp's tile.
  __device__ void write(StagingTile staging, int row, int col) const {
#pragma unroll
    for (int j = 0; j < StagingTile::kCols / 8; ++j) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        store_shared(staging.address(8 * lower + lane_index() / 4, 8 * j + lane_index() % 4 * 2),
                     acc_[row / 16][col / 8 + j].pair(lower));
      }
    }
  }

 protected:
  using Accumulator = typename Mma::Accumulator[kDown][kAcross];

  static __device__ void clear(Accumulator& sums) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) sums[i / kAcross][i % kAcross] = {};
  }

  // Down one column and up the next, so that each MMA finds an operand of the last in the reuse cache.
  static __device__ void accumulate(Accumulator& sums, const Fragments& fragments) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const uint32_t* b = &fragments.b[j / 2][j % 2 * 2];
#pragma unroll
      for (int turn = 0; turn < kDown; ++turn) {
        const int i = j % 2 ? kDown - 1 - turn : turn;
        Mma::issue(sums[i][j], fragments.a[i], b[0], b[1]);
      }
    }
  }

  Accumulator acc_;

 private:
  const ReaderA a_{Tile::row()};
  const ReaderB b_{Tile::col()};
};

// For float32 that did not come by TMA, which rounds it on the way.
template <class Mma, class Stage, int kWarpsM, int kWarpsN>
class RoundingMmaProduct : public MmaProduct<Mma, Stage, kWarpsM, kWarpsN> {
  using Base = MmaProduct<Mma, Stage, kWarpsM, kWarpsN>;

 public:
  __device__ void multiply(typename Base::Fragments fragments, int slice) {
    round(fragments.a);
    round(fragments.b);
    Base::multiply(fragments, slice);
  }

 private:
  template <int kCount>
  static __device__ void round(uint32_t (&fragments)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) fragments[i / 4][i % 4] = round_to_tf32(fragments[i / 4][i % 4]);
  }
};

}  // namespace tw
