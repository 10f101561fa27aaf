// The warp that issues every MMA of Blackwell's attention. The sums lag a step behind the scores, from one
// task into the next too, so the tensor cores have three MMAs to run during each softmax.
#pragma once

#include "attention/tcgen05_memory.cuh"

namespace tw {

template <class Shared, class ScoreMma, class ValueMma>
class Multiplier {
  using Stages = typename Shared::Stages;
  using Q = typename Stages::Q;
  using K = typename Stages::K;
  using V = typename Stages::V;
  using Group = typename ScoreMma::Group;
  static constexpr int kTileN = K::kRows;

 public:
  __device__ Multiplier(Shared& shared, uint32_t tmem_start)
      : stages_(shared.stages), tiles_(shared.tiles), tmem_(tmem_start) {}

  __device__ void multiply(const Task& task) {
#pragma unroll 1
    for (int key = task.keys.begin; key < task.keys.end; key += kTileN) {
      const bool is_first = key == task.keys.begin, is_last = key + kTileN >= task.keys.end;
#pragma unroll
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        if (is_first) stages_.q_ring.consumer_wait({tile, q_phase_});
        make_scores(tile, is_last);
        if (owes_sums_) make_sums(tile);
      }
      owes_sums_ = true;
      accumulates_ = !is_first;
      v_cursor_ = k_cursor_;
      k_cursor_.advance();
      ++step_.index;
    }
    q_phase_ ^= 1;
  }

  __device__ void finish() {
#pragma unroll 1
    for (int tile = 0; owes_sums_ && tile < kQueryTiles; ++tile) make_sums(tile);
  }

 private:
  __device__ void make_scores(int tile, bool frees_q) {
    if (tile == 0) stages_.k_ring.consumer_wait(k_cursor_);
    take_over_tmem(tiles_[1 - tile].scores_loaded, tile == 0 ? step_.previous() : step_);
    if (!elect_one()) return;

    const OperandDescriptor<Q> q(descriptor_start(stages_.q), tile * sizeof(Q));
    const OperandDescriptor<K> k(descriptor_start(stages_.k), k_cursor_.stage * sizeof(K));
#pragma unroll
    for (int col = 0; col < Q::kCols; col += ScoreMma::kK) {
      ScoreMma::issue(tmem_.scores(), q.at(0, col), k.at(0, col), col > 0);
    }
    Group::commit(tiles_[tile].scores_made);
    if (frees_q) stages_.q_ring.consumer_release({tile, q_phase_});
    if (tile == kQueryTiles - 1) stages_.k_ring.consumer_release(k_cursor_);
  }

  // Of the step before this one.
  __device__ void make_sums(int tile) {
    if (tile == 0) stages_.v_ring.consumer_wait(v_cursor_);
    take_over_tmem(tiles_[tile].operands_ready, step_.previous());
    if (!elect_one()) return;

    const OperandDescriptor<V> v(descriptor_start(stages_.v), v_cursor_.stage * sizeof(V));
#pragma unroll
    for (int row = 0; row < kTileN; row += ValueMma::kK) {
      ValueMma::issue(tmem_.sums(tile), tmem_.weights(tile) + row / 2, v.at(0, row), accumulates_ || row > 0);
    }
    if (tile == kQueryTiles - 1) stages_.v_ring.consumer_release(v_cursor_);
    Group::commit(tiles_[tile].sums_made);
  }

  Stages& stages_;
  TileSignals (&tiles_)[kQueryTiles];
  const typename Shared::Tmem tmem_;
  Step step_;
  PipelineState<Stages::kStages> k_cursor_, v_cursor_;
  int q_phase_ = 0;
  bool owes_sums_ = false, accumulates_ = false;
};

}  // namespace tw
