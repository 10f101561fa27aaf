// Stores a warp fragment's result straight from registers: to `out`, or under split-KV to the workspace.
#pragma once

#include "attention/online_softmax.cuh"

namespace tw::attention {

// These stores are predicated. A branch in which lanes may diverge would make ptxas give up on uniform
// registers for the whole loop around it.
__device__ inline void store_if(bool wanted, void* address, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(uint32_t{wanted}),
               "l"(address), "f"(value));
}

__device__ inline void store_if(bool wanted, void* address, uint32_t low, uint32_t high) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(uint32_t{wanted}),
      "l"(address), "r"(low), "r"(high));
}

// Of one of a lane's two rows, if it is wanted.
template <class Args>
__device__ void store_lse(const Args& args, const Task& task, const Softmax& softmax, int first_row,
                          int half) {
  if (!args.result.lse.address) return;
  const auto [query, head, exists] = query_row(args, task, first_row + lane_row(half));
  store_if(exists && lane_col() == 0, row_address(args.result.lse, task.batch, head, query),
           softmax.stats(half).lse());
}

// One of a lane's two rows of the result, from `first_col` on. Constructing it stores the row's log-sum-exp,
// if that is wanted. A split stores its RowStats instead, since a large row_max would swallow the logarithm
// of row_sum.
template <class Args>
class ResultRow {
 public:
  __device__ ResultRow(const Args& args, const Task& task, const Softmax& softmax, int first_row, int half,
                       int first_col = 0)
      : args_(args), half_(half), is_partial_(task.is_partial), scale_(softmax.final_scale(half)) {
    const auto [query, head, exists] = query_row(args, task, first_row + lane_row(half));
    const auto& result = args.result;
    cols_ = exists ? result.v_dim - first_col : 0;
    if (is_partial_) {
      const uint64_t row = task.first_partial + static_cast<uint32_t>(query) * args.scheduler.heads + head;
      address_ = result.partials.out + (row * result.partials.pitch + first_col) * sizeof(float);
      const RowStats stats = softmax.stats(half);
      store_if(exists && first_col + lane_col() == 0,
               reinterpret_cast<RowStats*>(result.partials.stats) + row, __float_as_uint(stats.row_max),
               __float_as_uint(stats.row_sum));
    } else {
      address_ = row_address(result.out, task.batch, head, query) + first_col * result.out.col_bytes;
      if (first_col == 0) store_lse(args, task, softmax, first_row, half);
    }
  }

  // For rows that are contiguous, and start and end on 16 bytes.
  template <class Element, int kValues>
  __device__ void store_vectors(const float (&o)[kValues]) const {
    if (is_partial_) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        float* target = reinterpret_cast<float*>(address_) + lane_col() + col_of(i);
        const float2 values = scaled_pair(o, i);
        store_if(col_of(i) < cols_, target, __float_as_uint(values.x), __float_as_uint(values.y));
      }
      return;
    }
    // Neighbouring lanes trade a pair, so that a quad fills a whole 32-byte sector with each store.
    const bool is_odd = lane_index() % 2;
    const int own_col = is_odd ? lane_col() + 6 : lane_col();
#pragma unroll
    for (int i = 0; i < kValues; i += 8) {
      const float2 near = scaled_pair(o, i), far = scaled_pair(o, i + 4);
      const uint32_t left = Element::pack(near.x, near.y), right = Element::pack(far.x, far.y);
      const uint32_t traded = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
      Element* target = reinterpret_cast<Element*>(address_) + own_col + col_of(i);
      store_if(own_col + col_of(i) < cols_, target, is_odd ? traded : left, is_odd ? right : traded);
    }
  }

  // For any type, strides and alignment.
  template <int kValues>
  __device__ void store_elements(const float (&o)[kValues]) const {
    const int64_t col_bytes = is_partial_ ? sizeof(float) : args_.result.out.col_bytes;
    const FloatType type = is_partial_ ? FloatType::kFloat32 : args_.result.out.type;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int col = lane_col() + col_of(i);
      if (half_of(i) == half_ && col < cols_) {
        store_float(address_ + col * col_bytes, type, o[i] * scale_);
      }
    }
  }

 private:
  template <int kValues>
  __device__ float2 scaled_pair(const float (&o)[kValues], int index) const {
    return {o[index + 2 * half_] * scale_, o[index + 2 * half_ + 1] * scale_};
  }

  const Args& args_;
  const int half_;
  const bool is_partial_;
  const float scale_;
  uint8_t* address_;
  int cols_;  // 0 for a row that is not the task's
};

// The epilogue of a warp fragment whose softmax has been finalized.
template <class Element, class Args, int kValues>
__device__ void store_o(const float (&o)[kValues], const Softmax& softmax, const Args& args, const Task& task,
                        int first_row, int first_col = 0) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ResultRow<Args>(args, task, softmax, first_row, half, first_col).template store_vectors<Element>(o);
  }
}

}  // namespace tw::attention
