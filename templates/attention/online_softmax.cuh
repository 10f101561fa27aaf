// The online softmax. In FlashAttention's words, S = Q K^T, and P = exp(scale * S - row_max), and O sums P V
// over the tiles of keys. When a tile raises a row's maximum, that row's O and row_sum so far are multiplied
// by acc_scale. The result is O / row_sum.
#pragma once

#include "attention/pages.cuh"
#include "attention/task.cuh"
#include "include/any_float.cuh"
#include "include/approx.cuh"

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

__device__ inline float huge_scale(float scale) {
  constexpr uint32_t kExponent = 0x7f800000, kOneInExponent = 0x00800000;
  return __uint_as_float((__float_as_uint(scale) & kExponent) + kOneInExponent);
}

// scale / huge_scale(scale), which lies from 1/2 to 1.
__device__ inline float share_of_huge_scale(float scale) {
  return __uint_as_float(__float_as_uint(scale) & 0x007fffff | __float_as_uint(0.5f));
}

__device__ inline float scale_for(float largest_score, float scale) {
  return fabsf(largest_score * scale) < kHugeLogit ? scale : huge_scale(scale);
}

// The softmax's denominator is row_sum * 2^row_max. So row_max is held already scaled.
struct alignas(8) RowStats {
  float row_max, row_sum;

  // 0 for a row that saw no key.
  __device__ float inverse_sum() const { return row_sum == 0.0f ? 0.0f : reciprocal_approx(row_sum); }

  // The log-sum-exp, to base e.
  __device__ float lse() const { return (row_max + __log2f(row_sum)) * kLn2; }
};

// ---- What comes before the softmax, in a tile that is not interior ----

// tanh.approx errs by 2^-11, which under a cap of 50 would move a weight by 2%. This errs by 2^-21. Near 0
// the quotient would cancel, and the polynomial of least relative error up to 3/8 takes over.
__device__ inline float tanh_of(float x) {
  const float far = fmaf(-2.0f, reciprocal_approx(1.0f + exp2_approx(x * (2.0f * kLog2E))), 1.0f);
  const float square = x * x;
  const float series = fmaf(square, fmaf(square, -0.0484870274f, 0.132897219f), -0.333323333f);
  return fabsf(x) < 0.375f ? fmaf(x, square * series, x) : far;
}

// See Scale. ptxas would start on all the scores at once, and spill. So each few wait for an earlier result,
// through a factor that is always 1.
template <class Args, int kValues>
__device__ void apply_factor(float (&s)[kValues], const Args& args, Scale scale) {
  constexpr int kAtOnce = 4;
  if (scale.is_plain(args)) return;
  if (__float_as_uint(args.softmax.softcap_log2)) {
    float factor = scale.factor;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (i % kAtOnce == 0 && i > kAtOnce) factor *= fmaxf(s[i - kAtOnce - 1], 1.0f);
      s[i] = tanh_of(s[i] * factor);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kValues; ++i) s[i] *= scale.factor;
  }
}

// A mask is a word of bits, because one instruction turns several bits into predicates. Comparing would take
// two for each score. The range may reach past the word at either end.
__device__ inline uint32_t bits_of(Range range) {
  const auto bits_from = [](int first) { return __funnelshift_lc(0, ~0u, max(first, 0)); };
  return bits_from(range.begin) & ~bits_from(range.end);
}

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

template <int kValues>
__device__ void scale_rows(float (&o)[kValues], float2 factors) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) o[i] *= half_of(i) ? factors.y : factors.x;
}

// Which of a lane's columns each of its two rows sees, counted from the tile that starts at `first_key`.
// `first_row` is the fragment's, within the task.
struct SeenColumns {
  int first_key;
  Range halves[2];

  template <class Args>
  static __device__ SeenColumns of(const Args& args, const Task& task, int first_row, int first_key) {
    const int own_key = first_key + lane_col();
    const auto before = [&](int key) { return (key - own_key >> 3) * 2 + min(key - own_key & 7, 2); };
    SeenColumns columns{first_key};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range seen = task.mask.seen_by(args, query_row(args, task, first_row + lane_row(half)).query);
      columns.halves[half] = {before(seen.begin), before(seen.end)};
    }
    return columns;
  }

  // For that tile or a later one. A lane has one key in four.
  __device__ uint32_t bits(int half, int key) const {
    const int passed = key - first_key >> 2;
    return bits_of({halves[half].begin - passed, halves[half].end - passed});
  }
};

// Sets S to -inf where a row does not see a key. A lane has a bit for each of its own columns.
template <class Args, int kValues>
__device__ void apply_mask(float (&s)[kValues], const Args& args, const Task& task, const SeenColumns& seen,
                           int first_key) {
  static_assert(kValues / 2 <= 32);
  uint32_t holes = 0;
  if (task.has_holes) {
#pragma unroll 1
    for (int bit = 0; bit < kValues / 2; ++bit) {
      holes |= uint32_t{locate(args, task, first_key + lane_col() + bit / 2 * 8 + bit % 2).page == kNoPage}
               << bit;
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t visible = seen.bits(half, first_key) & ~holes;
#pragma unroll
    for (int bit = 0; bit < kValues / 2; ++bit) {
      if (!(visible & 1u << bit)) s[bit / 2 * 4 + half * 2 + bit % 2] = minus_infinity();
    }
  }
}

template <class Args, int kValues>
__device__ void apply_factor_and_mask(float (&s)[kValues], const Args& args, const Task& task, int first_row,
                                      int first_key) {
  apply_factor(s, args, task.scale);
  apply_mask(s, args, task, SeenColumns::of(args, task, first_row, first_key), first_key);
}

class Softmax {
 public:
  // Turns a tile of S into P in place, and updates row_max and row_sum.
  template <int kValues>
  __device__ void online_softmax(float (&s)[kValues], Scale scale) {
    float tile_max[2];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      tile_max[half_of(i)] = col_of(i) == 0 ? s[i] : fmaxf(tile_max[half_of(i)], s[i]);
    }
    float scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float largest = quad_max(tile_max[half]);
      scales[half] = scale_for(largest, scale.log2);
      update_row_max(half, largest * scales[half]);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      RowStats& row = rows_[half_of(i)];
      s[i] = exp2_approx(fmaf(s[i], scales[half_of(i)], -row.row_max));
      row.row_sum += s[i];
    }
  }

  // What makes the O of earlier tiles relative to the same row_max as the latest P.
  __device__ float2 acc_scale() const { return {acc_scale_[0], acc_scale_[1]}; }

  // Takes over a row's statistics from the threads that kept them. A quad's sums are added up later.
  __device__ void resume(int half, RowStats row) { rows_[half] = row; }

  // Adds up row_sum across each quad, and adds the attention sink: one more logit, which has no row of V.
  // Under split-KV only the first split counts the sink.
  template <bool kFloat32 = false, class Args>
  __device__ void finalize(const Args& args, const Task& task, int first_row) {
    const auto &sinks = args.softmax.sinks, &v_scales = args.softmax.v_scale;
    const float v_scale = v_scales.address ? load_element<float>(v_scales, task.kv_head) : 1.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowStats& row = rows_[half];
      row.row_sum = quad_sum(row.row_sum);
      // A sink, another split and the log-sum-exp all need the true logit. Fused into a subtraction below,
      // either product here would leave its rounding error in the exponent.
      if (fabsf(row.row_max) >= kHugeLogit)
        row.row_max = __fmul_rn(row.row_max, share_of_huge_scale(task.scale.log2));
      acc_scale_[half] = 1.0f;
      if (sinks.address && task.is_first_split) {
        const int head = query_row(args, task, first_row + lane_row(half)).head;
        const float given = load_float(sinks.address + head * sinks.stride_bytes, args.softmax.sinks_type);
        const float sink = __fmul_rn(given, kLog2E);
        update_row_max(half, sink);
        float exponent = sink - row.row_max;
        // A dominant sink scales the whole row, so a float32 result would show that product's rounding.
        constexpr float kRestOfLog2E = 1.92596303e-8f;
        if (kFloat32 && fabsf(sink) < 0x1p10f)
          exponent += fmaf(given, kRestOfLog2E, fmaf(given, kLog2E, -sink));
        row.row_sum += exp2_approx(exponent);
      }
      acc_scale_[half] *= v_scale;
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

}  // namespace tw::attention
