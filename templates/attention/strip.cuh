// A warp's 16 rows of scores or sums, as every MMA leaves them: of each eight columns, a lane holds two
// neighbours in row lane / 4, then the same two eight rows down. So a quad of lanes shares two rows.
#pragma once

#include "include/prelude.cuh"

namespace tw {

constexpr int kStripRows = 16;

// Which of the lane's two rows its value of that index is in.
__device__ constexpr int half_of(int index) { return index / 2 % 2; }

// Its column, counted from the lane's first.
__device__ constexpr int col_of(int index) { return index / 4 * 8 + index % 2; }

__device__ inline int lane_row(int half) { return lane_index() / 4 + 8 * half; }
__device__ inline int lane_col() { return lane_index() % 4 * 2; }

__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

template <int kValues>
__device__ void scale_rows(float (&strip)[kValues], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) strip[i] *= factors[half_of(i)];
}

// Sixteen columns, rounded in pairs, are the next MMA's A operand just where they lie.
template <class Element, int kValues>
__device__ void round_to_operands(uint32_t (&operands)[kValues / 8][4], const float (&strip)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; i += 2) operands[i / 8][i / 2 % 4] = Element::pack(strip[i], strip[i + 1]);
}

}  // namespace tw
