// The matmul main loop where every warp both loads and multiplies, from fragments in its registers.
//
//   Scheduler  next(work) gives the block's next tile; every warp walks the same sequence
//   Loader     owns shared memory. After begin(work), each step is fetched in parts and then committed;
//              await gives the oldest step, and it and drain also hold the block together
//   Math       a warp's accumulators. It loads and multiplies a step in an even number of slices along K
//   Epilogue   takes them, with kWarpBytes of shared memory to work in
#pragma once

#include "include/prelude.cuh"
#include "include/work.cuh"

template <class Math, int kStages, class Scheduler, class Loader, class Epilogue>
class SyncLoop {
  using Stage = typename Math::Stage;
  static constexpr int kSlices = Math::kSlices;
  // Spread over a step, copies do not fill the load unit's queue and stall the warp. But with two stages
  // they are due at the step's end, and must start at once.
  static constexpr int kFetchParts = kStages == 2 ? 1 : kSlices - 1;
  static_assert(kStages >= 2 && kSlices % 2 == 0);
  static_assert(Math::kThreads / kWarpThreads * Epilogue::kWarpBytes <= sizeof(Stage));

 public:
  using Shared = typename Loader::Shared;

  // A tile's first steps go to all stages but the last. They are on their way while that one serves the
  // epilogue of the tile before.
  static __device__ void run(Scheduler scheduler, Loader loader, Math math, Epilogue epilogue) {
    Shared& shared = dynamic_shared<Shared>();
    const uint32_t scratch =
        shared_address(&shared.stages[kStages - 1]) + warp_index() * Epilogue::kWarpBytes;
    loader.init(shared);
    await_previous_kernel();

    Work work, finished;
    for (bool has_finished = false;; has_finished = true, finished = work) {
      const bool has_work = scheduler.next(work);
      if (has_work) prime(shared, loader, work);
      if (has_finished) epilogue.store(scratch, math, finished);
      if (!has_work) return;
      multiply(shared, loader, math, work);
    }
  }

 private:
  static __device__ void prime(Shared& shared, Loader& loader, const Work& work) {
    loader.begin(work);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      loader.fetch(shared, stage, 0, 1);
      loader.commit(shared, stage);
    }
  }

  // Each slice's fragments are loaded while the one before is multiplied. So a stage has been read by the
  // start of its last slice, and the step's one barrier goes there, with MMAs at hand to cover it.
  static __device__ void multiply(Shared& shared, Loader& loader, Math& math, const Work& work) {
    const auto address = [&](int stage) { return shared_address(shared.stages) + stage * sizeof(Stage); };
    typename Math::Fragments fragments[2];
    int reading = 0, filling = kStages - 1, steps = work.steps;

    math.begin(work);
    loader.await(shared, reading);
    math.load(fragments[0], address(reading), 0);
#pragma unroll 1
    do {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          loader.commit(shared, filling);
          filling = reading;
          reading = reading == kStages - 1 ? 0 : reading + 1;
          loader.await(shared, reading);
        }
        math.load(fragments[(slice + 1) % 2], address(reading), (slice + 1) % kSlices);
        if (slice < kFetchParts) loader.fetch(shared, filling, slice, kFetchParts);
        math.multiply(fragments[slice % 2], slice);
      }
    } while (--steps != 0);
    loader.drain();
    math.end(work);
  }
};
