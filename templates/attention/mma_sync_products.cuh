// Attention's two products on the warp-level MMA. A warp's strips share each fragment of K and V that it
// reads.
#pragma once

#include "attention/strip.cuh"
#include "mma/mma_sync.cuh"

namespace tw {

template <class Mma, class Q, class K, class V, int kStrips>
class WarpProducts {
  static constexpr int kSide = 16;  // of what one ldmatrix reads

 public:
  using Scores = float[kStrips][K::kRows / 2];
  using Sums = float[kStrips][V::kCols / 2];

  __device__ explicit WarpProducts(int first_row) : q_(first_row) {}

  // Q is read again for each tile: its fragments would take the registers that a second strip needs.
  __device__ void add_scores(Scores& scores, uint32_t q_tile, uint32_t k_tile) const {
#pragma unroll
    for (int slice = 0; slice < Q::kCols / kSide; ++slice) {
      uint32_t queries[kStrips][4], keys[4];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        q_.read(queries[strip], q_tile, strip * kStripRows, slice);
#pragma unroll
      for (int key = 0; key < K::kRows; key += kSide) {
        k_.read(keys, k_tile, key, slice);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) multiply(scores[strip] + key / 2, queries[strip], keys);
      }
    }
  }

  __device__ void add_values(Sums& sums, const Scores& weights, uint32_t v_tile) const {
    uint32_t rounded[kStrips][V::kRows / kSide][4], values[4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      round_to_operands<typename V::Element>(rounded[strip], weights[strip]);
    }
#pragma unroll
    for (int slice = 0; slice < V::kRows / kSide; ++slice) {
#pragma unroll
      for (int col = 0; col < V::kCols; col += kSide) {
        v_.read(values, v_tile, col, slice);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          multiply(sums[strip] + col / 2, rounded[strip][slice], values);
        }
      }
    }
  }

 private:
  // Adds to sixteen columns of a strip.
  static __device__ void multiply(float* strip, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    FloatAccumulator* sums = reinterpret_cast<FloatAccumulator*>(strip);
    Mma::issue(sums[0], a, b[0], b[1]);
    Mma::issue(sums[1], a, b[2], b[3]);
  }

  const FragmentReader<Q, Side::kA> q_;
  const FragmentReader<K, Side::kB> k_{0};
  const FragmentReader<V, Side::kB> v_{0};
};

}  // namespace tw
