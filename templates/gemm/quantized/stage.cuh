// A k-block of quantised weights in shared memory, as they are packed, with the rows of x that they meet.
#pragma once

#include "gemm/quantized/packing.cuh"
#include "include/operand_layout.cuh"

namespace tw {

// The tile's weights are two halves, each a run of a matrix's rows. The second half follows the first, or
// holds the up rows of the first's gates.
struct QuantizedStage {
  static constexpr int kTileM = 32, kTileN = 128, kTileK = kPanel;
  static constexpr int kHalfRows = kTileN / 2, kHalfStrips = kHalfRows / kStripRows;
  static constexpr int kRowBytes = 64, kPlaneBytes = kTileN * kRowBytes;

  uint16_t x[kTileM][kTileK];
  // fp8 fills both planes, with 64 of K in each. Codes of four bits leave the second to their strips.
  uint8_t planes[2][kTileN][kRowBytes];
  float fp8_strips[kTileN];

  // These count bytes from the stage's start. Eight lanes that read together take a chunk each from four
  // places in two rows, which are neighbours, or two apart if gate and up rows alternate. The XORs put those
  // in different banks.
  static __device__ constexpr uint32_t x_at(uint32_t row, uint32_t chunk) {
    return row * sizeof(x[0]) + (chunk ^ chunk / 8 * 2 ^ row % 2) * kChunkBytes;
  }

  static __device__ constexpr uint32_t codes_at(uint32_t row, uint32_t chunk) {
    return sizeof(x) + (row ^ row / 2 % 2) * kRowBytes + chunk * kChunkBytes;
  }

  static __device__ constexpr uint32_t strips_at(bool is_fp8) {
    return sizeof(x) + (is_fp8 ? 2 : 1) * kPlaneBytes;
  }
};

// Keeps a value in its register. ptxas would work it out again in each k-block, but cannot see through a
// shuffle.
__device__ inline uint32_t kept(uint32_t value) { return __shfl_sync(~0u, value, lane_index()); }

template <class Value>
__device__ const Value* in_shared(uint32_t address) {
  return static_cast<const Value*>(__cvta_shared_to_generic(address));
}

}  // namespace tw
