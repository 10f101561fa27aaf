// Writes a finished strip straight from registers. Where keys are split, `out` and `lse` are the workspace.
#pragma once

#include "attention/softmax.cuh"

namespace tw {

// A branch in which lanes may part would make ptxas give up on uniform registers for the whole loop around
// it.
__device__ inline void store_if(bool wanted, void* address, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(uint32_t{wanted}),
               "l"(address), "f"(value));
}

__device__ inline void store_if(bool wanted, void* address, uint32_t low, uint32_t high) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(uint32_t{wanted}),
      "l"(address), "r"(low), "r"(high));
}

// One of a lane's two rows of the result.
template <class Args>
class ResultRow {
 public:
  __device__ ResultRow(const Args& args, const Task& task, const Softmax& softmax, int strip_row, int half)
      : args_(args), half_(half), normaliser_(softmax.normaliser(half)) {
    const auto [query, head] = query_row(args, task, strip_row + lane_row(half));
    cols_ = query < args.seq_q ? args.v_dim : 0;
    address_ = args.out + task.part * args.out_split_bytes + task.batch * args.out_batch_bytes +
               head * args.out_head_bytes + query * args.out_row_bytes;
    if (args.lse) {
      uint8_t* of_head = args.lse + task.part * args.lse_split_bytes + task.batch * args.lse_batch_bytes +
                         head * args.lse_head_bytes;
      store_if(query < args.seq_q && lane_col() == 0, reinterpret_cast<float*>(of_head) + query,
               softmax.log_sum_exp(half));
    }
  }

  // Rows must be contiguous, and start and end on 16 bytes.
  template <class Element, int kValues>
  __device__ void store_vectors(const float (&sums)[kValues]) const {
    if (args_.out_type == kFloat32) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        float* target = reinterpret_cast<float*>(address_) + lane_col() + col_of(i);
        const float2 values = pair(sums, i);
        store_if(col_of(i) < cols_, target, __float_as_uint(values.x), __float_as_uint(values.y));
      }
      return;
    }
    // Neighbouring lanes trade a pair, so that a quad fills a whole 32-byte sector with each store.
    const bool is_odd = lane_index() % 2;
    const int own_col = is_odd ? lane_col() + 6 : lane_col();
#pragma unroll
    for (int i = 0; i < kValues; i += 8) {
      const float2 near = pair(sums, i), far = pair(sums, i + 4);
      const uint32_t left = Element::pack(near.x, near.y), right = Element::pack(far.x, far.y);
      const uint32_t traded = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
      Element* target = reinterpret_cast<Element*>(address_) + own_col + col_of(i);
      store_if(own_col + col_of(i) < cols_, target, is_odd ? traded : left, is_odd ? right : traded);
    }
  }

  // Any type, strides and alignment.
  template <int kValues>
  __device__ void store_elements(const float (&sums)[kValues], int first_col) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int col = first_col + lane_col() + col_of(i);
      if (half_of(i) == half_ && col < cols_) {
        store_float(address_ + col * args_.out_col_bytes, args_.out_type, sums[i] * normaliser_);
      }
    }
  }

 private:
  template <int kValues>
  __device__ float2 pair(const float (&sums)[kValues], int index) const {
    return {sums[index + 2 * half_] * normaliser_, sums[index + 2 * half_ + 1] * normaliser_};
  }

  const Args& args_;
  const int half_;
  const float normaliser_;
  uint8_t* address_;
  int cols_;
};

template <class Element, class Args, int kValues>
__device__ void store_strip(const float (&sums)[kValues], const Softmax& softmax, const Args& args,
                            const Task& task, int strip_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ResultRow<Args>(args, task, softmax, strip_row, half).template store_vectors<Element>(sums);
  }
}

}  // namespace tw
