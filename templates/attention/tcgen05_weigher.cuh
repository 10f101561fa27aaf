// A warp that turns 32 rows of one tile's scores into weights, a row to a thread.
#pragma once

#include "attention/row_softmax.cuh"
#include "attention/tcgen05_memory.cuh"

namespace tw {

template <class Args, class Shared, int kPolynomialPeriod>
class Weigher {
  using K = typename Shared::Stages::K;
  static constexpr int kTileN = K::kRows, kChunks = kTileN / kChunkCols;
  using Softmax = RowSoftmax<typename K::Element, kChunks, kPolynomialPeriod>;

 public:
  __device__ Weigher(const Args& args, Shared& shared, uint32_t tmem_start, uint32_t warp)
      : args_(args),
        tile_(warp / kWarpgroupWarps),
        row_(first_tmem_lane(warp) + lane_index()),
        signals_(shared.tiles[tile_]),
        tmem_(tmem_start + tmem_offset(first_tmem_lane(warp), 0)) {}

  __device__ void weigh(const Task& task) {
    const KeyRange seen = task.mask.seen_by(query_row(args_, task, tile_ * kTmemLanes + row_).query);
    Softmax softmax;
#pragma unroll 1
    for (int key = task.keys.begin; key < task.keys.end; key += kTileN, ++step_.index) {
      typename Softmax::Scores scores;
      load_scores(scores);
      if (!task.is_interior(key, kTileN))
        mask_row(scores, {seen.begin - key, seen.end - key}, args_.scale_sign);

      const float decay = softmax.raise_maximum(scores, args_.scale_log2);
      if (key != task.keys.begin) {
        last_report().decays[row_] = decay;
        last_report().send();
      }
      store_weights(softmax, scores);
    }
    last_report().denominators[row_] = softmax.denominator();
    last_report().send();
  }

 private:
  __device__ void load_scores(typename Softmax::Scores& scores) {
    take_over_tmem(signals_.scores_made, step_);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      tmem_load_rows(scores[chunk], tmem_.scores() + chunk * kChunkCols);
    }
    tmem_wait_loads();
    hand_over_tmem(signals_.scores_loaded);
  }

  __device__ void store_weights(Softmax& softmax, const typename Softmax::Scores& scores) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      typename Softmax::Weights weights;
      softmax.weigh(weights, scores, chunk, args_.scale_log2);
      // The last step's weights are still being multiplied when these scores come, so this waits late.
      if (chunk == 0) take_over_tmem(signals_.sums_made, step_.previous());
      tmem_store_rows(tmem_.weights(tile_) + chunk * kChunkCols / 2, weights);
    }
    tmem_wait_stores();
    hand_over_tmem(signals_.operands_ready);
  }

  __device__ Report& last_report() const { return signals_.reports[step_.previous().report()]; }

  const Args& args_;
  const uint32_t tile_, row_;
  TileSignals& signals_;
  const typename Shared::Tmem tmem_;
  Step step_;
};

}  // namespace tw
