// The online softmax, from a tile of S to the stored result. In FlashAttention's words, S = Q K^T, and
// P = exp(scale * S - row_max), and O sums P V over the tiles of keys. When a tile raises a row's maximum,
// that row's O and row_sum so far are multiplied by acc_scale. The result is O / row_sum.
//
// In order: a row's statistics; the softmax of a warp fragment; the store of a fragment's result; and, for
// tcgen05 alone, the softmax of a thread that holds a whole row.
#pragma once

#include "attention/task.cuh"
#include "include/any_float.cuh"
#include "include/approx.cuh"
#include "include/float_pair.cuh"

namespace tw::attention {

// ---- A row's statistics ----

// All is in base 2. There the exponential is one instruction, and log2(e) folds into the scale.

// row_max starts here and not at -inf, so that subtracting it from a masked element of S never gives NaN.
constexpr float kLowest = -3.40282347e38f;

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

// One FMA scales a score and subtracts row_max, which is the largest score scaled and rounded. So the largest
// P is 2 to the power of that rounding error, which cancels in O / row_sum as long as float16 can hold it.
//
// From this logit on it cannot. But here even the next float below the largest score has a weight under
// 2^-16, so a larger scale gives the same softmax. The next power of two is such a scale, and rounds nothing.
constexpr float kHugeLogit = 0x1p28f;

template <class SoftmaxArgs>
__device__ float scale_for(float largest_score, const SoftmaxArgs& args) {
  return fabsf(largest_score * args.scale_log2) < kHugeLogit ? args.scale_log2 : args.huge_scale_log2;
}

// The softmax's denominator is row_sum * 2^row_max. So row_max is held already scaled.
struct alignas(8) RowStats {
  float row_max, row_sum;

  // 0 for a row that saw no key.
  __device__ float inverse_sum() const { return row_sum == 0.0f ? 0.0f : reciprocal_approx(row_sum); }

  // The log-sum-exp, to base e.
  __device__ float lse() const { return (row_max + __log2f(row_sum)) * kLn2; }
};

// ---- The softmax of a warp fragment ----

// A warp fragment is 16 rows of S or O, as mma.sync and wgmma leave them in registers. Of every eight
// columns, a lane holds two neighbours in row lane / 4, and then the same two in the row eight below. So a
// lane has values of two rows, one in each half of the fragment, and a quad of lanes has all of those two
// rows.

// The half, and so the row, that a lane's value of that index is in.
__device__ constexpr int half_of(int index) { return index / 2 % 2; }

// Its column, counted from lane_col().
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

// Rounds P for the MMA of P V. Sixteen columns of an accumulator, packed in pairs, are laid out just as an A
// operand, so no value changes lanes.
template <class Element, int kValues>
__device__ void pack_p(uint32_t (&p)[kValues / 8][4], const float (&fragment)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; i += 2) p[i / 8][i / 2 % 4] = Element::pack(fragment[i], fragment[i + 1]);
}

// Sets S to -inf where a row does not see a key. `first_row` is the fragment's, within the task.
//
// It also applies the sign of the scale, which may be 0. The softmax takes the maximum before it scales, and
// needs -inf to stay -inf, so it can only be given a positive factor: the scale's magnitude.
template <class Args, int kValues>
__device__ void apply_mask(float (&s)[kValues], const Args& args, const Task& task, int first_row,
                           int first_key) {
  const auto seen_by_row = [&](int half) {
    const KeyRange seen = task.mask.seen_by(query_row(args, task, first_row + lane_row(half)).query);
    const int own_key = first_key + lane_col();
    return KeyRange{seen.begin - own_key, seen.end - own_key};
  };
  const KeyRange seen[2] = {seen_by_row(0), seen_by_row(1)};
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const auto [begin, end] = seen[half_of(i)];
    s[i] = begin <= col_of(i) && col_of(i) < end ? s[i] * args.softmax.scale_sign : minus_infinity();
  }
}

class Softmax {
 public:
  // Turns a tile of S into P in place, and updates row_max and row_sum.
  template <int kValues, class SoftmaxArgs>
  __device__ void online_softmax(float (&s)[kValues], const SoftmaxArgs& args) {
    float tile_max[2];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      tile_max[half_of(i)] = col_of(i) == 0 ? s[i] : fmaxf(tile_max[half_of(i)], s[i]);
    }
    float scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float largest = quad_max(tile_max[half]);
      scales[half] = scale_for(largest, args);
      update_row_max(half, largest * scales[half]);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      RowStats& row = rows_[half_of(i)];
      s[i] = exp2_approx(fmaf(s[i], scales[half_of(i)], -row.row_max));
      row.row_sum += s[i];
    }
  }

  // Makes the O of earlier tiles relative to the same row_max as the latest P.
  template <int kValues>
  __device__ void rescale_o(float (&o)[kValues]) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) o[i] *= acc_scale_[half_of(i)];
  }

  // Takes over the statistics of the fragment's 16 rows from RowSoftmax. One lane of each quad gets the sum.
  __device__ void resume(const RowStats* rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowStats row = rows[lane_row(half)];
      rows_[half] = {row.row_max, lane_col() == 0 ? row.row_sum : 0.0f};
    }
  }

  // Adds up row_sum across each quad, and adds the attention sink: one more logit, which has no row of V.
  // Under split-KV only the first split counts the sink.
  template <class Args>
  __device__ void finalize(const Args& args, const Task& task, int first_row) {
    const auto& sinks = args.softmax.sinks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowStats& row = rows_[half];
      row.row_sum = quad_sum(row.row_sum);
      // A sink, another split and the log-sum-exp all need the true logit. Fused into a subtraction below,
      // either product here would leave its rounding error in the exponent.
      if (fabsf(row.row_max) >= kHugeLogit)
        row.row_max = __fmul_rn(row.row_max, args.softmax.scale_over_huge);
      acc_scale_[half] = 1.0f;
      if (sinks.address && task.split == 0) {
        const int head = query_row(args, task, first_row + lane_row(half)).head;
        const float sink =
            __fmul_rn(load_float(sinks.address + head * sinks.stride_bytes, args.softmax.sinks_type), kLog2E);
        update_row_max(half, sink);
        row.row_sum += exp2_approx(sink - row.row_max);
      }
    }
  }

  // After `finalize`: the factor that turns a row of O into the result, and the row's statistics.
  __device__ float final_scale(int half) const { return acc_scale_[half] * rows_[half].inverse_sum(); }
  __device__ RowStats stats(int half) const { return rows_[half]; }

 private:
  __device__ void update_row_max(int half, float logit) {
    RowStats& row = rows_[half];
    const float row_max = fmaxf(row.row_max, logit);
    acc_scale_[half] = exp2_approx(row.row_max - row_max);
    row = {row_max, row.row_sum * acc_scale_[half]};
  }

  // Until `finalize`, a lane's row_sum covers only its own columns.
  RowStats rows_[2] = {{kLowest, 0.0f}, {kLowest, 0.0f}};
  float acc_scale_[2];
};

// ---- The result, stored straight from registers. Under split-KV, `out` and `lse` are the workspace ----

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

// One of a lane's two rows of the result. Constructing it stores the row's log-sum-exp, if that is wanted.
// A split stores its RowStats instead, since a large row_max would swallow the logarithm of row_sum.
template <class Args>
class ResultRow {
 public:
  __device__ ResultRow(const Args& args, const Task& task, const Softmax& softmax, int first_row, int half)
      : args_(args), half_(half), scale_(softmax.final_scale(half)) {
    const auto [query, head] = query_row(args, task, first_row + lane_row(half));
    const auto& result = args.result;
    cols_ = query < args.seq_q ? result.v_dim : 0;
    address_ = head_address(result.out, task.batch, head, task.split * result.out_split_bytes) +
               query * result.out.row_bytes;
    if (result.lse.address) {
      uint8_t* of_head = head_address(result.lse, task.batch, head, task.split * result.lse_split_bytes);
      const bool wanted = query < args.seq_q && lane_col() == 0, is_split = result.lse_split_bytes != 0;
      const RowStats stats = softmax.stats(half);
      store_if(wanted && !is_split, reinterpret_cast<float*>(of_head) + query, stats.lse());
      store_if(wanted && is_split, reinterpret_cast<RowStats*>(of_head) + query,
               __float_as_uint(stats.row_max), __float_as_uint(stats.row_sum));
    }
  }

  // For rows that are contiguous, and start and end on 16 bytes.
  template <class Element, int kValues>
  __device__ void store_vectors(const float (&o)[kValues]) const {
    if (args_.result.out.type == FloatType::kFloat32) {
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
  __device__ void store_elements(const float (&o)[kValues], int first_col) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int col = first_col + lane_col() + col_of(i);
      if (half_of(i) == half_ && col < cols_) {
        store_float(address_ + col * args_.result.out.col_bytes, args_.result.out.type, o[i] * scale_);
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
  const float scale_;
  uint8_t* address_;
  int cols_;  // 0 for a row past the last query
};

// The epilogue of a warp fragment whose softmax has been finalized.
template <class Element, class Args, int kValues>
__device__ void store_o(const float (&o)[kValues], const Softmax& softmax, const Args& args, const Task& task,
                        int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ResultRow<Args>(args, task, softmax, first_row, half).template store_vectors<Element>(o);
  }
}

// ---- For tcgen05: the softmax of a thread that holds a whole row of S, as it comes from TMEM ----

// The row is held in chunks, so that the mask of a chunk is one word of bits.
constexpr int kChunkCols = 32;

__device__ inline FloatPair exp2_of_each(FloatPair x) {
  const float2 halves = x.split();
  return {exp2_approx(halves.x), exp2_approx(halves.y)};
}

// 2^x on the FMA units, for x under 127. It is exact at integers, and otherwise within 3.1e-6. A cubic's 1e-4
// would do for P, but would show in the log-sum-exp. -inf gives 0, and NaN gives NaN.
__device__ inline FloatPair exp2_polynomial(FloatPair x) {
  constexpr int kBias = 127, kFractionBits = 23;
  // -127 becomes an exponent field of 0, which is the float 0.
  const auto as_exponent = [](float sum) { return __uint_as_float(__float_as_uint(sum) << kFractionBits); };
  x = {max_or_nan(x.split().x, -kBias), max_or_nan(x.split().y, -kBias)};

  // Floats of this size have no fraction, so the sum's last bits are the integer nearest to x, plus the bias.
  constexpr float kRounder = (1 << kFractionBits) + kBias;
  const FloatPair sum = x + kRounder, fraction = x - (sum - kRounder);

  // Of the quartics that are 1 at 0, this has the least relative error from -1/2 to 1/2.
  FloatPair power = multiply_add(fraction, 0.00958285294f, 0.0559064262f);
  power = multiply_add(fraction, power, 0.240240991f);
  power = multiply_add(fraction, power, 0.693124175f);
  power = multiply_add(fraction, power, 1.0f);
  return power * FloatPair(as_exponent(sum.split().x), as_exponent(sum.split().y));
}

// As the apply_mask of a fragment, the scale's sign included. `seen` counts from the row's first column.
template <int kChunks>
__device__ void apply_mask(float (&s)[kChunks][kChunkCols], KeyRange seen, float scale_sign) {
  if (scale_sign != 1.0f) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) scale_by_pairs(s[chunk], scale_sign);
  }
  const auto bits_from = [](int col) { return __funnelshift_lc(0, ~0u, max(col, 0)); };
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    // One instruction turns several bits into predicates, where comparing would take two for each column.
    const int first = chunk * kChunkCols;
    const uint32_t visible = bits_from(seen.begin - first) & ~bits_from(seen.end - first);
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) {
      if (!(visible & 1u << i)) s[chunk][i] = minus_infinity();
    }
  }
}

// In a clock, a Blackwell SM does 512 times as many tensor-core FLOPs as exponentials, which would make the
// exponentials the bottleneck. So one pair of columns in every kPolynomialPeriod takes the polynomial.
template <class Element, int kChunks, int kPolynomialPeriod>
class RowSoftmax {
 public:
  using S = float[kChunks][kChunkCols];
  using PChunk = uint32_t[kChunkCols / 2];

  // Returns acc_scale. The result does not depend on which row_max is subtracted, so long as P stays in
  // range. So row_max stays behind until some P would pass 2^kRescaleThreshold. Until then acc_scale is
  // exactly 1, and O needs no rescaling.
  template <class SoftmaxArgs>
  __device__ float update_row_max(const S& s, const SoftmaxArgs& args) {
    const float largest = tile_max(s);
    scale_ = scale_for(largest, args);
    const float logit = __fmul_rn(largest, scale_);
    const float row_max = logit - row_max_ > kRescaleThreshold ? logit : row_max_;
    const float acc_scale = exp2_approx(row_max_ - row_max);
    row_max_ = row_max;
    row_sum_ = row_sum_ * acc_scale;
    return acc_scale;
  }

  // Turns one chunk of S into P, rounded for the MMA, and adds it to row_sum.
  __device__ void apply_exp2(PChunk& p, const S& s, int chunk) {
#pragma unroll
    for (int i = 0; i < kChunkCols; i += 2) {
      const FloatPair pair(s[chunk][i], s[chunk][i + 1]);
      const FloatPair x = multiply_add(pair, scale_, -row_max_);
      const bool is_polynomial = (chunk * kChunkCols + i) / 2 % kPolynomialPeriod == 1;
      const FloatPair power = is_polynomial ? exp2_polynomial(x) : exp2_of_each(x);
      row_sum_ = row_sum_ + power;
      p[i / 2] = Element::pack(power.split().x, power.split().y);
    }
  }

  __device__ RowStats stats() const { return {row_max_, row_sum_.split().x + row_sum_.split().y}; }

 private:
  // P must fit float16, which reaches to just under 2^16.
  static constexpr float kRescaleThreshold = 8.0f;

  // Each chunk has its own chain of dependent instructions, so that the chains can be interleaved.
  static __device__ float tile_max(const S& s) {
    float of_row;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      float of_chunk = s[chunk][0];
#pragma unroll
      for (int i = 1; i + 1 < kChunkCols; i += 2) of_chunk = max3(of_chunk, s[chunk][i], s[chunk][i + 1]);
      const float last = s[chunk][kChunkCols - 1];
      of_row = chunk == 0 ? fmaxf(of_chunk, last) : max3(of_row, of_chunk, last);
    }
    return of_row;
  }

  float row_max_ = kLowest;
  float scale_;        // of the latest tile
  FloatPair row_sum_;  // of the even columns, and of the odd ones
};

}  // namespace tw::attention
