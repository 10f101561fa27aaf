// A warp that looks after 32 rows of each tile's sums, so that the softmax need not. Between two steps it
// rescales them, if a row's maximum has moved; after a task's last it writes the result.
#pragma once

#include "attention/result.cuh"
#include "attention/row_softmax.cuh"
#include "attention/tcgen05_memory.cuh"

namespace tw {

template <class Args, class Shared>
class Corrector {
  using V = typename Shared::Stages::V;
  static constexpr int kTileN = V::kRows, kHeadDim = V::kCols;

 public:
  __device__ Corrector(const Args& args, Shared& shared, uint32_t tmem_start, uint32_t warp)
      : args_(args),
        tiles_(shared.tiles),
        first_row_(first_tmem_lane(warp)),
        tmem_(tmem_start + tmem_offset(first_row_, 0)) {
    if (!elect_one()) return;
    for (TileSignals& tile : tiles_) tile.operands_ready.arrive();
  }

  __device__ void follow(const Task& task) {
#pragma unroll 1
    for (int key = task.keys.begin + kTileN; key < task.keys.end; key += kTileN, ++step_.index) {
#pragma unroll 1
      for (int tile = 0; tile < kQueryTiles; ++tile) rescale(tile);
    }
#pragma unroll 1
    for (int tile = 0; tile < kQueryTiles; ++tile) store(task, tile);
    step_.index += !task.is_empty();
  }

 private:
  __device__ const Report& await_step(int tile) {
    Report& report = tiles_[tile].reports[step_.report()];
    report.written.wait(step_.report_phase());
    take_over_tmem(tiles_[tile].sums_made, step_);
    return report;
  }

  // Every lane has read the report, and the next step's sums may be made.
  __device__ void end_step(int tile) {
    __syncwarp();
    hand_over_tmem(tiles_[tile].operands_ready);
  }

  __device__ void rescale(int tile) {
    const float decay = await_step(tile).decays[first_row_ + lane_index()];
    if (__any_sync(~0u, decay != 1.0f)) {
#pragma unroll 1
      for (int col = 0; col < kHeadDim; col += kChunkCols) {
        float sums[kChunkCols];
        tmem_load_rows(sums, tmem_.sums(tile) + col);
        tmem_wait_loads();
        scale_by_pairs(sums, decay);
        tmem_store_rows(tmem_.sums(tile) + col, sums);
      }
      tmem_wait_stores();
    }
    end_step(tile);
  }

  // In strips, where a quad of lanes fills a whole sector with each store. A row to a thread would fill half.
  __device__ void store(const Task& task, int tile) {
    const Report* report = task.is_empty() ? nullptr : &await_step(tile);
#pragma unroll 1
    for (int strip = 0; strip < kWarpThreads; strip += kStripRows) {
      const int row = first_row_ + strip;
      Softmax softmax;
      float sums[kHeadDim / 2] = {};
      if (!task.is_empty()) {
        softmax.resume(report->denominators + row);
        tmem_load_fragment(sums, tmem_.sums(tile) + tmem_offset(strip, 0));
        tmem_wait_loads();
        if (strip + kStripRows == kWarpThreads) end_step(tile);
      }
      softmax.finish(args_, task, tile * kTmemLanes + row);
      store_strip<typename V::Element>(sums, softmax, args_, task, tile * kTmemLanes + row);
    }
  }

  const Args& args_;
  TileSignals (&tiles_)[kQueryTiles];
  const uint32_t first_row_;
  const typename Shared::Tmem tmem_;
  Step step_;
};

}  // namespace tw
