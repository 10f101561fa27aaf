// The warp-level MMA: its fragments, and a warp's tile of them. The instruction itself is in sync.j2.
#pragma once

#include "include/elements.cuh"
#include "include/operand_layout.cuh"
#include "gemm/epilogue/staging.cuh"
#include "include/shared_access.cuh"
#include "gemm/scheduler/work.cuh"
#include "mma/warp_tile.cuh"

// A lane's part of 16 x 8 sums: two neighbours in row lane / 4, and the same two eight rows down.
struct FloatSums {
  float registers[4];

  __device__ float2 pair(int lower) const { return {registers[2 * lower], registers[2 * lower + 1]}; }
};

struct HalfSums {
  uint32_t registers[2];

  __device__ float2 pair(int lower) const {
    const uint16_t left = registers[lower], right = registers[lower] >> 16;
    return {Float16{left}.widen(), Float16{right}.widen()};
  }
};

// Loads four matrices of 8 rows by 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ void load_matrices(uint32_t (&matrices)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  }
}

enum class Side { kA, kB };

// Reads 16 of M or N by 32 bytes of K as four matrices: one fragment of A, or two of B.
template <class Operand, Side kSide>
class FragmentReader {
  using Layout = OperandLayout<Operand>;
  static constexpr bool kReadsWords = !Operand::kKMajor && Layout::kElementBytes == 4;
  static_assert(Operand::kKMajor || Layout::kElementBytes > 1, "ldmatrix cannot transpose bytes");

 public:
  static constexpr int kSliceK = 2 * Layout::kChunkElements;

  __device__ explicit FragmentReader(int first_mn) {
    const int lane = lane_index(), mn = first_mn + matrix_mn(lane / 8), k = matrix_k(lane / 8);
    if constexpr (kReadsWords) {
      own_ = Layout::at(first_mn + lane / 4, lane % 4);
    } else {
      own_ = Operand::kKMajor ? Layout::at(mn + lane % 8, k) : Layout::at(mn, k + lane % 8);
    }
  }

  __device__ void read(uint32_t (&matrices)[4], uint32_t tile, int mn, int slice) const {
    if constexpr (kReadsWords) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t offset = Layout::at(mn + matrix_mn(i), slice * kSliceK + matrix_k(i));
        load_shared(matrices[i], tile + Layout::moved(own_, offset));
      }
    } else {
      load_matrices<!Operand::kKMajor>(matrices, tile + Layout::moved(own_, Layout::at(mn, slice * kSliceK)));
    }
  }

 private:
  // The order in which the instruction wants them, in adjacent registers.
  static __device__ constexpr int matrix_mn(int i) { return (kSide == Side::kA ? i % 2 : i / 2) * 8; }
  static __device__ constexpr int matrix_k(int i) {
    return (kSide == Side::kA ? i / 2 : i % 2) * kSliceK / 2;
  }

  uint32_t own_;
};

template <class Mma, class Stage, int kWarpsM, int kWarpsN>
class MmaMath : public WarpTile<Stage, kWarpsM, kWarpsN> {
  using Tile = WarpTile<Stage, kWarpsM, kWarpsN>;
  using ReaderA = FragmentReader<typename Stage::A, Side::kA>;
  using ReaderB = FragmentReader<typename Stage::B, Side::kB>;

 public:
  static constexpr int kDown = Tile::kRows / 16, kAcross = Tile::kCols / 8;
  static constexpr int kSlices = Stage::kTileK / ReaderA::kSliceK;

  struct Fragments {
    uint32_t a[kDown][4], b[kAcross / 2][4];
  };

  __device__ void begin(const Work&) { clear(sums_); }

  __device__ void load(Fragments& fragments, uint32_t stage, int slice) const {
#pragma unroll
    for (int i = 0; i < kDown; ++i) a_.read(fragments.a[i], stage, 16 * i, slice);
#pragma unroll
    for (int j = 0; j < kAcross / 2; ++j) b_.read(fragments.b[j], stage + sizeof(Stage::a), 16 * j, slice);
  }

  __device__ void multiply(const Fragments& fragments, int) { accumulate(sums_, fragments); }

  __device__ void end(const Work&) {}

  // The patch at that row and column of the warp's tile.
  __device__ void write(Patch patch, int row, int col) const {
#pragma unroll
    for (int j = 0; j < Patch::kCols / 8; ++j) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        store_shared(patch.address(8 * lower + lane_index() / 4, 8 * j + lane_index() % 4 * 2),
                     sums_[row / 16][col / 8 + j].pair(lower));
      }
    }
  }

 protected:
  using Accumulator = typename Mma::Sums[kDown][kAcross];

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

  Accumulator sums_;

 private:
  const ReaderA a_{Tile::row()};
  const ReaderB b_{Tile::col()};
};
