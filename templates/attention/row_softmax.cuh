// The online softmax of a thread that has a whole row of scores, as TMEM gives them.
#pragma once

#include "attention/exponential.cuh"
#include "attention/float_pair.cuh"
#include "attention/mask.cuh"

namespace tw {

// A row is held in chunks, each of which one word of bits can mask.
constexpr int kChunkCols = 32;

__device__ inline FloatPair power_of_two(FloatPair x) {
  const float2 halves = x.split();
  return {power_of_two(halves.x), power_of_two(halves.y)};
}

// The same on the FMA units, for x under 127. It is exact at integers, and otherwise within 3.1e-6: a cubic's
// 1e-4 would do for the weights, but would show in the log-sum-exp. -inf gives 0, and NaN gives NaN.
__device__ inline FloatPair polynomial_power_of_two(FloatPair x) {
  constexpr int kBias = 127, kFractionBits = 23;
  const auto at_least_zeros_exponent = [](float value) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(float{-kBias}));
    return value;
  };
  const auto as_exponent = [](float sum) { return __uint_as_float(__float_as_uint(sum) << kFractionBits); };
  x = {at_least_zeros_exponent(x.split().x), at_least_zeros_exponent(x.split().y)};

  // Floats of this size have no fraction, so the sum's last bits are the nearest integer, plus the bias.
  constexpr float kRounder = (1 << kFractionBits) + kBias;
  const FloatPair sum = x + kRounder, fraction = x - (sum - kRounder);

  // Of the quartics that are 1 at 0, this has the least relative error from -1/2 to 1/2.
  FloatPair power = multiply_add(fraction, 0.00958285294f, 0.0559064262f);
  power = multiply_add(fraction, power, 0.240240991f);
  power = multiply_add(fraction, power, 0.693124175f);
  power = multiply_add(fraction, power, 1.0f);
  return power * FloatPair(as_exponent(sum.split().x), as_exponent(sum.split().y));
}

// As mask_scores in softmax.cuh, which says why the sign is applied here. `seen` counts from the first score.
template <int kChunks>
__device__ void mask_row(float (&scores)[kChunks][kChunkCols], KeyRange seen, float scale_sign) {
  if (scale_sign != 1.0f) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) scale_by_pairs(scores[chunk], scale_sign);
  }
  const auto bits_from = [](int col) { return __funnelshift_lc(0, ~0u, max(col, 0)); };
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    // One instruction turns several bits into predicates, where comparing would take two for each column.
    const int first = chunk * kChunkCols;
    const uint32_t visible = bits_from(seen.begin - first) & ~bits_from(seen.end - first);
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) {
      if (!(visible & 1u << i)) scores[chunk][i] = minus_infinity();
    }
  }
}

// An SM has 512 times as many FLOPs in its tensor cores as it has exponentials, so one pair of scores in
// every kPolynomialPeriod takes the polynomial.
template <class Element, int kChunks, int kPolynomialPeriod>
class RowSoftmax {
 public:
  using Scores = float[kChunks][kChunkCols];
  using Weights = uint32_t[kChunkCols / 2];

  // Returns the factor that the sums over earlier tiles need. Any reference gives the same quotient, so it
  // stays where it is, and the factor is 1, until a weight would pass 2^kHeadroom.
  __device__ float raise_maximum(const Scores& scores, float scale_log2) {
    const float logit = largest(scores) * scale_log2;
    const float maximum = logit - maximum_ > kHeadroom ? logit : maximum_;
    const float decay = power_of_two(maximum_ - maximum);
    maximum_ = maximum;
    sum_ = sum_ * decay;
    return decay;
  }

  __device__ void weigh(Weights& weights, const Scores& scores, int chunk, float scale_log2) {
#pragma unroll
    for (int i = 0; i < kChunkCols; i += 2) {
      const FloatPair pair(scores[chunk][i], scores[chunk][i + 1]);
      const FloatPair x = multiply_add(pair, scale_log2, -maximum_);
      const bool is_polynomial = (chunk * kChunkCols + i) / 2 % kPolynomialPeriod == 1;
      const FloatPair weight = is_polynomial ? polynomial_power_of_two(x) : power_of_two(x);
      sum_ = sum_ + weight;
      weights[i / 2] = Element::pack(weight.split().x, weight.split().y);
    }
  }

  __device__ Denominator denominator() const { return {maximum_, sum_.split().x + sum_.split().y}; }

 private:
  // Float16 reaches to just under 2^16.
  static constexpr float kHeadroom = 8.0f;

  // Each chunk has a chain of its own, so that no instruction waits for the one before it.
  static __device__ float largest(const Scores& scores) {
    float of_row;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      float of_chunk = scores[chunk][0];
#pragma unroll
      for (int i = 1; i + 1 < kChunkCols; i += 2) {
        of_chunk = max3(of_chunk, scores[chunk][i], scores[chunk][i + 1]);
      }
      const float last = scores[chunk][kChunkCols - 1];
      of_row = chunk == 0 ? fmaxf(of_chunk, last) : max3(of_row, of_chunk, last);
    }
    return of_row;
  }

  float maximum_ = kLowest;
  FloatPair sum_;
};

}  // namespace tw
