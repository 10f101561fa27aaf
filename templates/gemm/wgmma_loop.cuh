// The matmul main loop on Hopper: one warpgroup loads, the others multiply and store.
//
//   Scheduler  next(work) gives the block's next tile; every warp walks the same sequence
//   Loader     fills a Stage, and owns the ring's arrival count and the producer's registers
//   Product    turns a tile's stages into accumulators: see wgmma_products.cuh
//   Epilogue   takes each warp's finished strips of 16 rows
#pragma once

#include "gemm/loader/producer.cuh"
#include "gemm/scheduler/work.cuh"
#include "include/pipeline.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// Consumers either share each tile by rows, or play ping-pong: each takes every other tile whole, and
// stores it while the other has the tensor cores.
template <int kConsumers_, bool kPingPong_, int kBlocksPerSm_>
struct Roles {
  static constexpr int kConsumers = kConsumers_, kBlocksPerSm = kBlocksPerSm_;
  static constexpr bool kPingPong = kPingPong_;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kConsumersPerTile = kPingPong ? 1 : kConsumers;
};

template <class Roles, int kStages, class Scheduler, class Loader, class Product, class Epilogue>
class WgmmaLoop {
  using Stage = typename Loader::Stage;
  using Cursor = PipelineState<kStages>;
  static constexpr int kConsumerRows = Stage::kTileM / Roles::kConsumersPerTile;

 public:
  struct Shared {
    Stage stages[kStages];
    typename Epilogue::Buffers buffers;
    Pipeline<kStages, Loader::kSharingBlocks> ring;
    Barrier turn[2];
    Barrier epilogue;
  };

  static __device__ void run(Scheduler scheduler, Loader loader, Product product, Epilogue epilogue) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();

    if (warp == 0 && elect_one()) {
      loader.prefetch();
      epilogue.init(shared.epilogue);
      shared.ring.init(Loader::kArrivals, Roles::kConsumersPerTile * kWarpgroupWarps);
      if constexpr (Roles::kPingPong) {
        for (Barrier& turn : shared.turn) turn.init(kWarpgroupWarps);
      }
      fence_barrier_init();
    }
    if constexpr (Loader::kSharingBlocks > 1 || Epilogue::kReachesPeers) {
      __syncwarp();
      cluster_sync_relaxed();
    } else {
      __syncthreads();
    }
    pdl_wait();
    pdl_launch_dependents();

    if (warp < kWarpgroupWarps) {
      if constexpr (kMovesRegisters) setmaxnreg_dec<Loader::kRegisters>();
      if (Loader::takes_part(warp)) produce(shared.stages, shared.ring, scheduler, loader, warp);
    } else {
      if constexpr (kMovesRegisters) setmaxnreg_inc<kConsumerRegisters>();
      consume(shared, scheduler, product, epilogue, warp - kWarpgroupWarps);
    }
  }

 private:
  // A block starts with its share of the SM's 64K registers split evenly, in multiples of eight a thread.
  // A lone consumer has enough with that.
  static constexpr bool kMovesRegisters = Roles::kConsumers > 1;
  static constexpr int kStartingRegisters = 65536 / Roles::kBlocksPerSm / Roles::kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      kStartingRegisters + (kStartingRegisters - Loader::kRegisters) / Roles::kConsumers / 8 * 8;

  static __device__ void consume(Shared& shared, Scheduler& scheduler, Product& product, Epilogue& epilogue,
                                 uint32_t warp) {
    const int consumer = warp / kWarpgroupWarps;
    const int first_row = Roles::kPingPong ? 0 : consumer * kConsumerRows;
    const int strip_row = first_row + warp % kWarpgroupWarps * 16;
    Cursor cursor;
    uint32_t tiles = 0;

    for (Work work; scheduler.next(work); ++tiles) {
      if (Roles::kPingPong && tiles % 2 != consumer) {
        cursor.skip(work.steps);
        continue;
      }
      epilogue.begin(work);
      // Taking turns also keeps a consumer from waiting laps ahead, where a phase's parity would mislead it.
      if (Roles::kPingPong && tiles > 0) shared.turn[consumer].wait((tiles - 1) / 2 % 2);
      const auto pass_turn = [&] {
        if (Roles::kPingPong && lane_index() == 0) shared.turn[1 - consumer].arrive();
      };

      float accumulator[kConsumerRows / kWgmmaM][Stage::kTileN / 2];
      product.compute(accumulator, shared.stages, shared.ring, cursor, work, first_row, pass_turn);
      epilogue.template store<kWgmmaM>(shared.buffers, shared.epilogue, accumulator, work, warp, strip_row);
    }
    epilogue.finish();
  }
};

}  // namespace tw
