// For tcgen05: the online softmax of a thread that holds a whole row of S, as it comes from TMEM.
#pragma once

#include "attention/online_softmax.cuh"
#include "include/float_pair.cuh"

namespace tw::attention {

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

// As the apply_factor_and_mask of a fragment, for a row that sees those keys.
template <class Args, int kChunks>
__device__ void apply_factor_and_mask(float (&s)[kChunks][kChunkCols], const Args& args, const Task& task,
                                      Range seen, int first_key) {
  apply_factor(reinterpret_cast<float (&)[kChunks * kChunkCols]>(s), args, task.scale);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int key = first_key + chunk * kChunkCols;
    uint32_t visible = bits_of({seen.begin - key, seen.end - key});
    if (task.has_holes) visible &= __ballot_sync(~0u, locate(args, task, key + lane_index()).page != kNoPage);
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
  __device__ float update_row_max(const S& s, Scale scale) {
    const float largest = tile_max(s);
    scale_ = scale_for(largest, scale.log2);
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
