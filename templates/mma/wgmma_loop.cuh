// The matmul main loop on Hopper: one warpgroup loads, the others multiply and store.
//
//   Scheduler  next(work) gives the block's next tile; every warp walks the same sequence
//   Loader     fills a Stage, and owns the ring's arrival count and the producer's registers
//   Epilogue   takes each warp's finished strips of 16 rows
#pragma once

#include "include/ring.cuh"
#include "include/work.cuh"
#include "mma/wgmma.cuh"

template <class Mma, int kStages, int kConsumers, class Scheduler, class Loader, class Epilogue>
class WgmmaLoop {
  using Stage = typename Loader::Stage;
  using Cursor = RingCursor<kStages>;

  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kConsumerRows = Stage::kTileM / kConsumers;
  static constexpr int kFragments = kConsumerRows / kWgmmaM;
  using Accumulator = typename Mma::Fragment[kFragments];

 public:
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;

  struct Shared {
    Stage stages[kStages];
    typename Epilogue::WarpShared epilogue[kConsumerWarps];
    Ring<kStages, Loader::kSharingBlocks> ring;
  };

  static __device__ void run(Scheduler scheduler, Loader loader, Epilogue epilogue) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();

    if (warp == 0 && elect_one()) {
      loader.prefetch();
      epilogue.prefetch();
      shared.ring.init(Loader::kArrivals, kConsumerWarps);
      publish_barriers();
    }
    if constexpr (Loader::kSharingBlocks > 1) {
      __syncwarp();
      cluster_sync_relaxed();
    } else {
      __syncthreads();
    }
    await_previous_kernel();

    if (warp < kWarpgroupWarps) {
      if constexpr (kMovesRegisters) shrink_registers<Loader::kRegisters>();
      if (Loader::takes_part(warp)) produce(shared, scheduler, loader);
    } else {
      if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
      consume(shared, scheduler, epilogue, warp - kWarpgroupWarps);
    }
  }

 private:
  // A block starts with the SM's 64K registers split evenly, in multiples of eight a thread. With one
  // consumer that is already all that a thread can address.
  static constexpr bool kMovesRegisters = kConsumers > 1;
  static constexpr int kPooledRegisters = 65536 / kThreads / 8 * 8 * (1 + kConsumers);
  static constexpr int kConsumerRegisters = (kPooledRegisters - Loader::kRegisters) / kConsumers / 8 * 8;

  // Runs ahead of the consumers by up to a lap, straight on into the next tile.
  static __device__ void produce(Shared& shared, Scheduler& scheduler, Loader& loader) {
    Cursor cursor;
    for (Work work; scheduler.next(work);) {
#pragma unroll 1
      for (int step = work.first_step; step < work.first_step + work.steps; ++step, cursor.advance()) {
        loader.load(shared.stages[cursor.stage], shared.ring.acquire(cursor), work, step);
      }
    }
    shared.ring.drain(cursor);
  }

  static __device__ void consume(Shared& shared, Scheduler& scheduler, Epilogue& epilogue, int warp) {
    const int first_row = warp / kWarpgroupWarps * kConsumerRows;
    const int strip_row = first_row + warp % kWarpgroupWarps * 16;
    Cursor cursor;
    for (Work work; scheduler.next(work);) {
      Accumulator accumulator;
      multiply(accumulator, shared, cursor, first_row, work.steps);
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        epilogue.store(shared.epilogue[warp], accumulator[fragment], work, strip_row + fragment * kWgmmaM);
      }
    }
    epilogue.finish();
  }

  // Each step is issued before the last one is awaited, so the tensor cores never run dry.
  static __device__ void multiply(Accumulator& accumulator, Shared& shared, Cursor& cursor, int first_row,
                                  int steps) {
    using A = typename Stage::A;
    using B = typename Stage::B;
    const uint32_t first_start = descriptor_start(shared.stages);

    // Returns the stage that it leaves in flight.
    const auto issue_step = [&](bool accumulate) {
      const int stage = cursor.stage;
      const uint32_t start = first_start + stage * (sizeof(Stage) / kDescriptorUnit);
      const MatrixDescriptor<A> a(start, A::offset_of(first_row, 0));
      const MatrixDescriptor<B> b(start, sizeof(A));
      shared.ring.await(cursor);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < Stage::kTileK; k += Mma::kK) {
#pragma unroll
        for (int fragment = 0; fragment < kFragments; ++fragment) {
          Mma::issue(accumulator[fragment], a.at(fragment * kWgmmaM, k), b.at(0, k), accumulate || k > 0);
        }
      }
      wgmma_commit();
      cursor.advance();
      return stage;
    };

    // The first step overwrites the accumulator, which saves clearing it.
    int in_flight = issue_step(false);
#pragma unroll 1
    while (--steps != 0) {
      const int issued = issue_step(true);
      wgmma_wait<1>();
      shared.ring.release(in_flight);
      in_flight = issued;
    }
    wgmma_wait<0>();
    shared.ring.release(in_flight);
#pragma unroll
    for (auto& fragment : accumulator) pin(fragment);
  }
};
