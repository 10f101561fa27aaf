// The warp-level MMA: its accumulators, and reading its operands. The instruction itself is in mma_sync.j2.
#pragma once

#include "include/elements.cuh"
#include "include/operand_layout.cuh"
#include "include/shared_access.cuh"

namespace tw {

// A lane's part of 16 x 8 sums: two neighbours in row lane / 4, and the same two eight rows down.
struct FloatAccumulator {
  float registers[4];

  __device__ float2 pair(int lower) const { return {registers[2 * lower], registers[2 * lower + 1]}; }
};

struct HalfAccumulator {
  uint32_t registers[2];

  __device__ float2 pair(int lower) const {
    const uint16_t left = registers[lower], right = registers[lower] >> 16;
    return {Float16{left}.widen(), Float16{right}.widen()};
  }
};

// Loads four matrices of 8 rows by 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ void ldmatrix_x4(uint32_t (&matrices)[4], uint32_t address) {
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

// To the nearest tf32. The tensor cores would drop the low 13 bits, which pulls every product towards zero.
// From sm_90 on this is one instruction, and breaks ties as TMA does: to even. Before, they go away from
// zero.
__device__ inline uint32_t round_to_tf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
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

  // Slices count from `first_k`, which must share no bit with their own first columns.
  __device__ explicit FragmentReader(int first_mn, int first_k = 0) {
    const int lane = lane_index(), mn = first_mn + matrix_mn(lane / 8), k = first_k + matrix_k(lane / 8);
    if constexpr (kReadsWords) {
      own_ = Layout::at(first_mn + lane / 4, first_k + lane % 4);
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
      ldmatrix_x4<!Operand::kKMajor>(matrices, tile + Layout::moved(own_, Layout::at(mn, slice * kSliceK)));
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

}  // namespace tw
