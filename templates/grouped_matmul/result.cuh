// What every kernel that writes a grouped matmul's result shares.
#pragma once

#include "grouped_matmul/glu.cuh"
#include "grouped_matmul/rows.cuh"
#include "include/any_float.cuh"

namespace tw {

// The 16-bit elements that one lane stores at a time.
constexpr int kVector = 8;

// A routing weight under 1 is applied before an expert's row is rounded, and any other after. So the row that
// is stored overflows only if it would both with and without its weight.
__device__ inline float weight_before_rounding(float weight) { return fabsf(weight) < 1.0f ? weight : 1.0f; }
__device__ inline float weight_after_rounding(float weight) { return fabsf(weight) < 1.0f ? 1.0f : weight; }

// Of the result's row with that index. These are two calls, since the second waits for the load.
template <class Args>
__device__ uint32_t weight_bits(const Args& args, int index) {
  return load_float_bits(row_address(args.epilogue.weights, index), args.epilogue.weights.type);
}

template <class Args>
__device__ float row_scale(const Args& args, uint32_t weight_bits) {
  return weight_before_rounding(widen_float_bits(weight_bits, args.epilogue.weights.type));
}

// Any strides and alignment. Columns past the edge are dropped. `result` has `out` and `has_vectors`.
template <class Result>
__device__ void store_vector(const Result& result, int n, uint8_t* row, int col, uint4 vector) {
  if (col >= n) return;
  if (result.has_vectors && col + kVector <= n) {
    *reinterpret_cast<uint4*>(row + col * sizeof(uint16_t)) = vector;
    return;
  }
  const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    uint8_t* const address = row + (col + i) * result.out.col_bytes;
    if (col + i < n) *reinterpret_cast<uint16_t*>(address) = pairs[i / 2] >> i % 2 * 16;
  }
}

template <class Element>
__device__ uint4 pack_vector(const float (&values)[kVector]) {
  return {Element::pack(values[0], values[1]), Element::pack(values[2], values[3]),
          Element::pack(values[4], values[5]), Element::pack(values[6], values[7])};
}

// The element of a kernel whose operands do not say which 16-bit type its result has.
struct EitherHalf {
  uint16_t bits;
};

template <class Element, class Args>
__device__ uint32_t pack_result(Element, const Args&, float low, float high) {
  return Element::pack(low, high);
}

template <class Args>
__device__ uint32_t pack_result(EitherHalf, const Args& args, float low, float high) {
  return args.product.result_type == FloatType::kFloat16 ? Float16::pack(low, high)
                                                         : Bfloat16::pack(low, high);
}

template <class Element, class Args>
__device__ uint4 pack_vector(const Args& args, const float (&values)[kVector]) {
  const auto pair = [&](int i) { return pack_result(Element{}, args, values[i], values[i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Of that column of the result. In a gated one, each has a bias for its gate and one for its up.
template <class Args>
__device__ uint32_t bias_bits(const Args& args, const Work& work, int col, bool of_up) {
  const auto& bias = args.epilogue.bias;
  const int64_t offset =
      expert_of(work) * bias.row_bytes + (of_up ? bias.outer_bytes : 0) + col * bias.col_bytes;
  return col < args.n ? load_float_bits(bias.address + offset, bias.type) : 0;
}

// Of that column of a tile of kCols weights.
template <int kCols, class Args>
__device__ uint32_t tile_bias_bits(const Args& args, const Work& work, uint32_t col, bool alternates) {
  const bool of_up = alternates ? col % 2 : args.epilogue.gated && col >= kCols / 2;
  return bias_bits(args, work, work.col + (alternates ? col / 2 : col - of_up * (kCols / 2)), of_up);
}

// Rows that no expert has belong to no tile. The grid's warps share them, and write their zeros.
template <class Args>
__device__ void clear_unrouted_rows(const Args& args, int warp, int block_warps) {
  if (!args.epilogue.clears) return;
  const int groups = args.scheduler.few_ids ? 0 : args.scheduler.groups;
  int routed = 0;
#pragma unroll 1
  for (int group = lane_index(); group < groups; group += kWarpThreads) {
    routed = max(routed, load_int(args.scheduler.ends, group * args.scheduler.ends_stride));
  }
  routed = __reduce_max_sync(~0u, routed);
  if (routed >= args.m) return;

  // Sorted rows have them at the end.
  const bool by_slot = args.epilogue.out.by_slot;
  const uint32_t first = (by_slot ? 0 : routed) + warp * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (uint32_t slot = first; slot < args.m; slot += block_warps * gridDim.x) {
    if (by_slot && expert_in(args.scheduler.ids, slot) != kNoExpert) continue;
    uint8_t* const row = row_address(args.epilogue.out, slot);
#pragma unroll 1
    for (int col = lane_index() * kVector; col < args.n; col += kWarpThreads * kVector) {
      store_vector(args.epilogue, args.n, row, col, {});
    }
  }
}

}  // namespace tw
