// A warpgroup of Hopper's attention, which takes 64 rows of each task. An SM has 256 times as many FLOPs in
// its tensor cores as it has exponentials, so the softmax must hide behind MMAs: a tile's scores are weighed
// while the last tile's weights, still in registers, are multiplied by V.
#pragma once

#include "attention/result.cuh"
#include "attention/turns.cuh"
#include "include/pipeline.cuh"
#include "mma/wgmma.cuh"

namespace tw {

template <class Args, class Shared, class ScoreMma, class ValueMma, int kConsumers>
class Consumer {
  using Q = typename Shared::Q;
  using K = typename Shared::K;
  using V = typename Shared::V;
  using Element = typename Q::Element;
  using Scores = typename ScoreMma::Fragment;
  using Sums = typename ValueMma::Fragment;
  using Cursor = PipelineState<Shared::kStages>;
  static constexpr int kTileN = K::kRows;
  using Weights = uint32_t[kTileN / ValueMma::kK][4];

 public:
  __device__ Consumer(const Args& args, Shared& shared, uint32_t warp)
      : args_(args), shared_(shared), warp_(warp), turns_(warp / kWarpgroupWarps) {}

  __device__ void attend(const Task& task) {
    Softmax softmax;
    Sums sums = {};
    if (task.is_empty()) {
      softmax.finish(args_, task, strip_row());
    } else {
      Weights weights;
      first_step(task, softmax, weights);
      // Edges have a loop of their own, which keeps the mask out of the one that matters.
      for (int key = task.keys.begin + kTileN; key < task.keys.end;) {
        if (task.is_interior(key, kTileN)) {
          const int end = min(task.keys.end, task.interior.end - kTileN + 1);
#pragma unroll 1
          for (; key < end; key += kTileN) step</*kMasked*/ false>(task, key, softmax, weights, sums);
        } else {
          step</*kMasked*/ true>(task, key, softmax, weights, sums);
          key += kTileN;
        }
      }
      last_step(task, softmax, weights, sums);
    }
    store_strip<Element>(sums, softmax, args_, task, strip_row());
  }

  __device__ void finish() const { turns_.finish(); }

 private:
  __device__ void first_step(const Task& task, Softmax& softmax, Weights& weights) {
    Scores scores;
    shared_.q_ring.consumer_wait(q_cursor_);
    shared_.k_ring.consumer_wait(cursor_);
    issue_scores(scores);
    wgmma_wait<0>();
    fence_operand(scores);
    shared_.k_ring.consumer_release(cursor_.stage);
    if (!task.is_interior(task.keys.begin, kTileN))
      mask_scores(scores, args_, task, strip_row(), task.keys.begin);
    softmax.weigh(scores, args_.scale_log2);
    round_to_operands<Element>(weights, scores);
    shared_.v_ring.consumer_wait(cursor_);
  }

  template <bool kMasked>
  __device__ void step(const Task& task, int key, Softmax& softmax, Weights& weights, Sums& sums) {
    const int previous = cursor_.stage;
    cursor_.advance();

    Scores scores;
    shared_.k_ring.consumer_wait(cursor_);
    turns_.take();
    issue_scores(scores);
    issue_sums(sums, weights, previous);
    turns_.pass();

    wgmma_wait<1>();
    fence_operand(scores);
    shared_.k_ring.consumer_release(cursor_.stage);
    if constexpr (kMasked) mask_scores(scores, args_, task, strip_row(), key);
    softmax.weigh(scores, args_.scale_log2);
    fence_operand(scores);
    // The next step's V is awaited here because a wait is a loop, across which ptxas moves nothing. It would
    // otherwise wait for the MMAs first, and take the exponentials after them.
    shared_.v_ring.consumer_wait(cursor_);

    wgmma_wait<0>();
    fence_operand(sums);
    shared_.v_ring.consumer_release(previous);
    softmax.rescale(sums);
    round_to_operands<Element>(weights, scores);
  }

  __device__ void last_step(const Task& task, Softmax& softmax, Weights& weights, Sums& sums) {
    shared_.q_ring.consumer_release(q_cursor_.stage);
    q_cursor_.advance();
    issue_sums(sums, weights, cursor_.stage);
    softmax.finish(args_, task, strip_row());
    wgmma_wait<0>();
    fence_operand(sums);
    shared_.v_ring.consumer_release(cursor_.stage);
    cursor_.advance();
  }

  __device__ void issue_scores(Scores& scores) const {
    const uint32_t q =
        descriptor_start(&shared_.q) + Q::offset(warp_ / kWarpgroupWarps * kWgmmaM, 0) / kDescriptorUnit;
    const uint32_t k = descriptor_start(shared_.k) + cursor_.stage * (sizeof(K) / kDescriptorUnit);
    wgmma_fence();
#pragma unroll
    for (int col = 0; col < Q::kCols; col += ScoreMma::kK) {
      ScoreMma::issue(scores, describe<Q>(q, col), describe<K>(k, col), col > 0);
    }
    wgmma_commit();
  }

  __device__ void issue_sums(Sums& sums, Weights& weights, int stage) const {
    const uint32_t v = descriptor_start(shared_.v) + stage * (sizeof(V) / kDescriptorUnit);
    wgmma_fence();
#pragma unroll
    for (int row = 0; row < kTileN; row += ValueMma::kK) {
      ValueMma::issue(sums, weights[row / ValueMma::kK], describe<V>(v, row));
    }
    wgmma_commit();
  }

  // Built anew for each MMA: adding to a whole descriptor would cost a carry into its constant half.
  template <class Operand>
  static __device__ uint64_t describe(uint32_t start, int k) {
    return MatrixDescriptor<Operand>(start, Operand::offset_of(0, k)).at(0, 0);
  }

  __device__ int strip_row() const { return warp_ * kStripRows; }

  const Args& args_;
  Shared& shared_;
  const uint32_t warp_;
  const Turns<kConsumers> turns_;
  PipelineState<1> q_cursor_;
  Cursor cursor_;  // of the latest tile of K, and of the tile of V that goes with it
};

}  // namespace tw
