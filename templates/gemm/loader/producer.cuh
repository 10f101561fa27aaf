// The loading side of a warp-specialised main loop.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/pipeline.cuh"

namespace tw {

// A loader that waits for its own copies has several of the producer's warps take the steps in turn.
template <class Loader>
constexpr int kWarpsTakingTurns = 1;

// Runs ahead of the consumers by up to a lap, straight on into the next tile.
template <class Stage, int kStages, class Ring, class Scheduler, class Loader>
__device__ void produce(Stage (&stages)[kStages], Ring& ring, Scheduler& scheduler, Loader& loader,
                        int warp) {
  constexpr uint32_t kTurns = kWarpsTakingTurns<Loader>;
  static_assert(kTurns <= kStages, "a warp would wait laps ahead, where a phase's parity would mislead it");
  PipelineState<kStages> cursor;
  uint32_t turn = 0;
  for (Work work; scheduler.next(work);) {
#pragma unroll 1
    for (int step = work.first_step; step < work.first_step + work.steps; ++step, cursor.advance()) {
      if (kTurns > 1 && turn++ % kTurns != warp) continue;
      loader.load(stages[cursor.stage], ring.producer_acquire(cursor), work, step);
    }
  }
  ring.producer_tail(cursor);
}

}  // namespace tw
