// The matmul main loop where every warp both loads and multiplies, from fragments in its registers.
//
//   Scheduler  next(work) gives the block's next tile; every warp walks the same sequence
//   Loader     owns shared memory. After begin(work), each step is fetched in parts to a stage's address,
//              then committed; await gives the oldest step. It and drain also hold the block together
//   Math       a warp's accumulators. It loads and multiplies a step in an even number of slices along K
//   Epilogue   takes them, with kWarpBytes of shared memory to work in
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/prelude.cuh"

namespace tw {

template <class Math, int kStages, class Scheduler, class Loader, class Epilogue>
class SyncLoop {
  using Stage = typename Math::Stage;
  static constexpr uint32_t kStageBytes = sizeof(Stage);
  static constexpr int kSlices = Math::kSlices;
  // Spread over two slices, copies do not fill the load unit's queue and stall the warp. But with two stages
  // they are due at the step's end, and must start at once.
  static constexpr int kFetchParts = kStages == 2 || kSlices == 2 ? 1 : 2;
  static_assert(kStages >= 2 && kSlices % 2 == 0);
  static_assert(Math::kThreads / kWarpThreads * Epilogue::kWarpBytes <= kStageBytes);

 public:
  using Shared = typename Loader::Shared;

  // A tile's first steps go to all stages but the last. They are on their way while that one serves the
  // epilogue of the tile before.
  static __device__ void run(Scheduler scheduler, Loader loader, Math math, Epilogue epilogue) {
    const uint32_t scratch = last_stage() + warp_index() * Epilogue::kWarpBytes;
    loader.init();
    pdl_wait();
    pdl_launch_dependents();

    Work next;
    for (bool has_work = start(scheduler, loader, next); has_work;) {
      const Work work = next;
      multiply(loader, math, work);
      has_work = start(scheduler, loader, next);
      epilogue.store(scratch, math, work);
    }
  }

 private:
  static __device__ uint32_t first_stage() { return shared_address(dynamic_shared<Shared>().stages); }
  static __device__ uint32_t last_stage() { return first_stage() + (kStages - 1) * kStageBytes; }

  static __device__ bool start(Scheduler& scheduler, Loader& loader, Work& work) {
    if (!scheduler.next(work)) return false;
    loader.begin(work);
#pragma unroll 1
    for (uint32_t stage = first_stage(); stage != last_stage(); stage += kStageBytes) {
      loader.fetch(stage, 0, 1);
      loader.commit(stage);
    }
    return true;
  }

  // Each slice's fragments are loaded while the one before is multiplied. So a stage has been read by the
  // start of its last slice, and the step's one barrier goes there, with MMAs at hand to cover it.
  static __device__ void multiply(Loader& loader, Math& math, const Work& work) {
    typename Math::Fragments fragments[2];
    uint32_t reading = first_stage(), filling = last_stage();
    int steps = work.steps;

    math.begin(work);
    loader.await();
    math.load(fragments[0], reading, 0);
#pragma unroll 1
    do {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          loader.commit(filling);
          filling = reading;
          reading = reading == last_stage() ? first_stage() : reading + kStageBytes;
          loader.await();
        }
        math.load(fragments[(slice + 1) % 2], reading, (slice + 1) % kSlices);
        if (slice < kFetchParts) loader.fetch(filling, slice, kFetchParts);
        math.multiply(fragments[slice % 2], slice);
      }
    } while (--steps != 0);
    loader.drain();
    math.end(work);
  }
};

}  // namespace tw
