// The online softmax of one strip of a task, for every family of kernels.
#pragma once

#include "attention/any_float.cuh"
#include "attention/exponential.cuh"
#include "attention/scheduler.cuh"
#include "attention/strip.cuh"

namespace tw {

// The largest score must stay the largest when scaled, and -inf must stay -inf. So Softmax knows only the
// scale's magnitude, and its sign, which may be 0, is applied here.
template <class Args, int kValues>
__device__ void mask_scores(float (&scores)[kValues], const Args& args, const Task& task, int strip_row,
                            int first_key) {
  const auto seen_by_row = [&](int half) {
    const KeyRange seen = task.mask.seen_by(query_row(args, task, strip_row + lane_row(half)).query);
    const int own_key = first_key + lane_col();
    return KeyRange{seen.begin - own_key, seen.end - own_key};
  };
  const KeyRange seen[2] = {seen_by_row(0), seen_by_row(1)};
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const auto [begin, end] = seen[half_of(i)];
    scores[i] = begin <= col_of(i) && col_of(i) < end ? scores[i] * args.scale_sign : minus_infinity();
  }
}

class Softmax {
 public:
  // Turns a tile's scores into weights, relative to each row's largest score so far.
  template <int kValues>
  __device__ void weigh(float (&scores)[kValues], float scale_log2) {
    float largest[2];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      largest[half_of(i)] = col_of(i) == 0 ? scores[i] : fmaxf(largest[half_of(i)], scores[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) raise_maximum(half, quad_max(largest[half]) * scale_log2);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      Denominator& row = rows_[half_of(i)];
      scores[i] = power_of_two(fmaf(scores[i], scale_log2, -row.maximum));
      row.sum += scores[i];
    }
  }

  // Makes the sums over earlier tiles relative to the same score as the latest weights.
  template <int kValues>
  __device__ void rescale(float (&sums)[kValues]) const {
    scale_rows(sums, decay_);
  }

  // Takes over from a softmax that kept a denominator for each of the strip's rows.
  __device__ void resume(const Denominator* strip) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Denominator row = strip[lane_row(half)];
      rows_[half] = {row.maximum, lane_col() == 0 ? row.sum : 0.0f};
    }
  }

  // Completes the denominators. Of a row's parts, the first counts the sink.
  template <class Args>
  __device__ void finish(const Args& args, const Task& task, int strip_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Denominator& row = rows_[half];
      row.sum = quad_sum(row.sum);
      decay_[half] = 1.0f;
      if (args.sinks && task.part == 0) {
        const int head = query_row(args, task, strip_row + lane_row(half)).head;
        const float sink = load_float(args.sinks + head * args.sinks_bytes, args.sinks_type) * kLog2E;
        raise_maximum(half, sink);
        row.sum += power_of_two(sink - row.maximum);
      }
    }
  }

  // These two are for after `finish`.
  __device__ float normaliser(int half) const { return decay_[half] * rows_[half].reciprocal(); }
  __device__ float log_sum_exp(int half) const { return rows_[half].natural_log(); }

 private:
  __device__ void raise_maximum(int half, float logit) {
    Denominator& row = rows_[half];
    const float maximum = fmaxf(row.maximum, logit);
    decay_[half] = power_of_two(row.maximum - maximum);
    row = {maximum, row.sum * decay_[half]};
  }

  // Until `finish`, a lane sums only its own columns.
  Denominator rows_[2] = {{kLowest, 0.0f}, {kLowest, 0.0f}};
  float decay_[2];
};

}  // namespace tw
