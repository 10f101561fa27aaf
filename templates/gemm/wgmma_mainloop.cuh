// The GEMM main loop on Hopper. A block is persistent and warp-specialised. Its first warpgroup loads
// k-blocks of A and B into a pipeline of stages, and the others multiply them with wgmma and store the tile.
//
//   Role       Warps          Waits on                Signals
//   ---------  -------------  ----------------------  -----------------------------------------------------
//   setup      one thread                             initialises every mbarrier. Then the block syncs, or
//                                                     the cluster if its blocks signal each other
//   producer   warpgroup 0    empty[stage]            full[stage]: it arrives with the stage's byte count,
//                                                     and TMA counts those bytes in. For fp8, each lane of
//                                                     a second warp arrives once its scales have landed
//   consumer   warpgroups 1+  full[stage], then its   empty[stage], once the wgmma that read the stage have
//                             own wgmma               ended. With multicast, in every block of the cluster
//   ping-pong  two consumers  its turn                the other's turn, after issuing its tile's last wgmma
//   exit       producer       every empty[stage]      (only with multicast, as peers still arrive at them)
//              consumers      their own TMA stores
//
// The two mbarriers of each stage are in Pipeline. `full` takes one arrival from a TMA loader, and `empty`
// one from each consumer warp that reads the stage. Nobody waits for the epilogue, so the producer is already
// loading the next tile while this one is stored.
//
// A Stage is a swizzled tile `a` and a tile `b`, each kTileK deep. A Work is an output tile: its first row
// and column, its batch and its k-blocks. Args holds the sizes and each policy's struct, declared in Python.
//
// Four policies make a kernel of it. With those in brackets it is tw.matmul, whose other two files to read
// are gemm/loader/tma.cuh and gemm/epilogue/tma_store.cuh.
//
//   Scheduler  next(work) gives the block's next tile. Every warp walks the same sequence, so they need not
//              tell each other. [RasterScheduler: an order that keeps the operands in L2]
//   Loader     load(stage, full, work, k_block) starts the copies that complete `full`. [TmaLoader]
//   Product    multiplies a tile's k-blocks. Both kinds are at the end of this file. [PipelinedProduct]
//   Epilogue   store(...) applies bias and activation, and writes the result. [TmaStoreEpilogue]
#pragma once

#include "gemm/product/wgmma_scales.cuh"
#include "gemm/scheduler/work.cuh"
#include "include/pipeline.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// Cooperative consumers share each tile by rows. Ping-pong consumers each take every other tile whole, so one
// has the tensor cores while the other runs its epilogue.
template <int kTileM, int kConsumers_, bool kPingPong_, int kBlocksPerSm_>
struct WgmmaRoles {
  static constexpr int kConsumers = kConsumers_, kBlocksPerSm = kBlocksPerSm_;
  static constexpr bool kPingPong = kPingPong_;
  static constexpr int kLeadingWarps = kWarpgroupWarps, kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (kLeadingWarps + kConsumerWarps) * kWarpThreads;
  static constexpr int kConsumersPerTile = kPingPong ? 1 : kConsumers;
  static constexpr int kConsumerRows = kTileM / kConsumersPerTile;

  // A wgmma leaves each of its four warps a fragment of 16 rows. This is where a consumer warp's first one
  // lies.
  static __device__ int fragment_row(int warp) {
    return warp / kWarpgroupWarps % kConsumersPerTile * kConsumerRows +
           warp % kWarpgroupWarps * kFragmentRows;
  }
};

// Lets two consumers issue their tiles' MMAs in turn. It also keeps a consumer from waiting for a stage a
// whole round of the pipeline early, when the phase's parity would mislead it.
class PingPongBarrier {
 public:
  __device__ void init() {
    for (Barrier& turn : turns_) turn.init(kWarpgroupWarps);
  }

  // `tile` counts the block's tiles, both consumers' together. The first has nobody to wait for.
  __device__ void wait(int consumer, uint32_t tile) {
    if (tile > 0) turns_[consumer].wait((tile - 1) / 2 % 2);
  }

  __device__ void pass(int consumer) {
    if (lane_index() == 0) turns_[1 - consumer].arrive();
  }

 private:
  Barrier turns_[2];
};

template <class Roles, int kStages, class Scheduler, class Loader, class Product, class Epilogue>
class WgmmaMainloop {
  using Stage = typename Loader::Stage;

 public:
  struct Shared {
    Stage stages[kStages];
    typename Epilogue::Buffers buffers;
    Pipeline<kStages, Loader::kMulticastBlocks> pipeline;
    PingPongBarrier ping_pong;
    Barrier epilogue;  // only cluster split-K uses it: see gemm/epilogue/cluster_reduce.cuh
  };

  static __device__ void run(Scheduler scheduler, Loader loader, Product product, Epilogue epilogue) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();

    if (warp == 0 && elect_one()) {
      loader.prefetch();
      epilogue.init(shared.epilogue);
      shared.pipeline.init(Loader::kArrivals, Roles::kConsumersPerTile * kWarpgroupWarps);
      if constexpr (Roles::kPingPong) shared.ping_pong.init();
      fence_barrier_init();
    }
    if constexpr (Loader::kMulticastBlocks > 1 || Epilogue::kUsesDsmem) {
      __syncwarp();
      cluster_sync_relaxed();
    } else {
      __syncthreads();
    }
    if (warp == 0 && elect_one()) loader.prefetch_weights(scheduler);
    __syncwarp();  // or the other lanes could reach the wait first, and hold the warp there
    // All of the above overlaps with the previous kernel on the stream.
    pdl_wait();
    pdl_launch_dependents();

    if (warp < Roles::kLeadingWarps) {
      if constexpr (kMovesRegisters) setmaxnreg_dec<Loader::kRegisters>();
      if (Loader::takes_part(warp)) produce(shared, scheduler, loader, warp);
    } else {
      if constexpr (kMovesRegisters) setmaxnreg_inc<kConsumerRegisters>();
      consume(shared, scheduler, product, epilogue, warp - Roles::kLeadingWarps);
    }
  }

 private:
  // A block starts with its share of the SM's 64K registers split evenly, in multiples of eight a thread. The
  // producer needs few, and gives the rest to the accumulators. A lone consumer has enough without them.
  static constexpr bool kMovesRegisters = Roles::kConsumers > 1;
  static constexpr int kStartingRegisters = 65536 / Roles::kBlocksPerSm / Roles::kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      kStartingRegisters + (kStartingRegisters - Loader::kRegisters) / Roles::kConsumers / 8 * 8;

  // Runs up to kStages k-blocks ahead of the consumers, straight on into the next tile. TMA needs only one
  // thread. A loader that must wait for its own copies has several warps, and each stage belongs to one of
  // them. Ping-pong consumers release stages out of order, so a warp that had not itself seen a stage's last
  // phase could wait a round early, when parity would mislead it.
  static __device__ void produce(Shared& shared, Scheduler& scheduler, Loader& loader, int warp) {
    PipelineState<kStages> state;
    for (Work work; scheduler.next(work);) {
#pragma unroll 1
      for (int k_block = work.first_k_block; k_block < work.end_k_block(); ++k_block, state.advance()) {
        if (Loader::kWarps > 1 && state.stage % Loader::kWarps != warp) continue;
        loader.load(shared.stages[state.stage], shared.pipeline.producer_acquire(state), work, k_block);
      }
    }
    shared.pipeline.producer_tail(state);
  }

  static __device__ void consume(Shared& shared, Scheduler& scheduler, Product& product, Epilogue& epilogue,
                                 uint32_t warp) {
    const int consumer = warp / kWarpgroupWarps;
    const int first_row = Roles::kPingPong ? 0 : consumer * Roles::kConsumerRows;
    const int fragment_row = first_row + warp % kWarpgroupWarps * kFragmentRows;
    PipelineState<kStages> state;
    uint32_t tile = 0;

    for (Work work; scheduler.next(work); ++tile) {
      if (Roles::kPingPong && tile % 2 != consumer) {
        state.skip(work.k_blocks);
        continue;
      }
      if (Roles::kConsumersPerTile > 1 && work.spare_rows > 0 &&
          first_row >= Stage::kTileM - work.spare_rows) {
        release_unread(shared, state, work);
        continue;
      }
      // Starts to fetch the bias, which has the whole product in which to arrive.
      epilogue.begin(work);
      if constexpr (Roles::kPingPong) shared.ping_pong.wait(consumer, tile);
      const auto all_issued = [&] {
        if constexpr (Roles::kPingPong) shared.ping_pong.pass(consumer);
      };

      // A thread's share of each 64 x kTileN accumulator.
      float acc[Roles::kConsumerRows / kWgmmaM][Stage::kTileN / 2];
      product.compute(acc, shared.stages, shared.pipeline, state, work, first_row, all_issued);
      epilogue.template store<kWgmmaM>(shared.buffers, shared.epilogue, acc, work, warp, fragment_row);
    }
    epilogue.finish();
  }

  // For a consumer that has none of the tile's rows. The other then has all four tensor cores, and takes half
  // the time. Each stage is still waited for, by every lane before one releases it. Otherwise this warp's
  // arrivals could run a phase ahead of the other consumer's, or one of its lanes fall a phase behind.
  static __device__ void release_unread(Shared& shared, PipelineState<kStages>& state, const Work& work) {
#pragma unroll 1
    for (int left = work.k_blocks; left != 0; --left, state.advance()) {
      shared.pipeline.consumer_wait(state);
      __syncwarp();
      shared.pipeline.consumer_release(state.stage);
    }
  }
};

// Tell wgmma where one stage's operands lie, with A from `first_row` on.
template <class Stage>
struct StageDescriptors {
  using A = typename Stage::A;
  using B = typename Stage::B;

  __device__ StageDescriptors(const Stage* stages, int stage, int first_row)
      : start(descriptor_start(stages) + stage * (sizeof(Stage) / kDescriptorUnit)),
        a(start, A::offset_of(first_row, 0)),
        b(start, sizeof(A)) {}

  uint32_t start;
  MatrixDescriptor<A> a;
  MatrixDescriptor<B> b;
};

// The tensor cores accumulate the whole of K. Each k-block is issued before the one before it is waited for,
// so they never run dry. It calls `all_issued` as soon as it has no more work for them.
template <class Args, class Mma>
class PipelinedProduct {
 public:
  __device__ explicit PipelinedProduct(const Args&) {}

  template <int kFragments, class Stage, class Pipeline, class Callback>
  __device__ void compute(typename Mma::Fragment (&acc)[kFragments], const Stage* stages, Pipeline& pipeline,
                          typename Pipeline::State& state, const Work& work, int first_row,
                          Callback all_issued) const {
    // Returns the stage that its MMAs are still reading.
    const auto issue_k_block = [&](bool accumulate) {
      const int stage = state.stage;
      const StageDescriptors<Stage> operands(stages, stage, first_row);
      pipeline.consumer_wait(state);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < Stage::kTileK; k += Mma::kK) {
#pragma unroll
        for (int fragment = 0; fragment < kFragments; ++fragment) {
          Mma::issue(acc[fragment], operands.a.at(fragment * kWgmmaM, k), operands.b.at(0, k),
                     accumulate || k > 0);
        }
      }
      wgmma_commit();
      state.advance();
      return stage;
    };

    // The first k-block overwrites the accumulators, which saves clearing them.
    int in_flight = issue_k_block(false);
#pragma unroll 1
    for (int left = work.k_blocks - 1; left != 0; --left) {
      const int issued = issue_k_block(true);
      wgmma_wait<1>();
      pipeline.consumer_release(in_flight);
      in_flight = issued;
    }
    all_issued();
    wgmma_wait<0>();
    pipeline.consumer_release(in_flight);
#pragma unroll
    for (auto& fragment : acc) fence_operand(fragment);
  }
};

// For fp8, where the tensor cores keep only about 13 bits of a sum. They sum each k-block of 128 alone. The
// consumer then scales it and adds it in true float32, while the other consumer has the tensor cores.
template <class Args, class Mma>
class PromotedProduct {
 public:
  __device__ explicit PromotedProduct(const Args& args) : args_(args) {}

  template <int kFragments, class Stage, class Pipeline, class Callback>
  __device__ void compute(typename Mma::Fragment (&acc)[kFragments], const Stage* stages, Pipeline& pipeline,
                          typename Pipeline::State& state, const Work& work, int first_row,
                          Callback all_issued) const {
    static_assert(Stage::kTileK == kScaleBlock && kScaleBlock % Stage::kTileN == 0,
                  "one scale of B a k-block");
    constexpr int kValues = Stage::kTileN / 2;

    StagedScales scales(first_row, args_.product.blockwise);
#pragma unroll
    for (int i = 0; i < kFragments * kValues; ++i) acc[i / kValues][i % kValues] = 0.0f;

    int left = work.k_blocks, stage;
#pragma unroll 1
    do {
      stage = state.stage;
      --left;
      const StageDescriptors<Stage> operands(stages, stage, first_row);
      pipeline.consumer_wait(state);
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        typename Mma::Fragment partial;
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < Stage::kTileK; k += Mma::kK) {
          Mma::issue(partial, operands.a.at(fragment * kWgmmaM, k), operands.b.at(0, k), k > 0);
        }
        wgmma_commit();
        const float2 scale = scales.of_rows(stages[stage], fragment);
        if (fragment == kFragments - 1) __syncwarp();  // one lane releases the stage for all
        wgmma_wait<0>();
        fence_operand(partial);
        if (fragment == kFragments - 1 && left != 0) pipeline.consumer_release(stage);
#pragma unroll
        for (int i = 0; i < kValues; ++i) acc[fragment][i] += partial[i] * (i / 2 % 2 ? scale.y : scale.x);
      }
      state.advance();
    } while (left != 0);
    all_issued();
    // The last stage is still held, for the scales of its columns.
    scales.apply_to_columns(acc, stages[stage]);
    __syncwarp();
    pipeline.consumer_release(stage);
  }

 private:
  const Args& args_;
};

}  // namespace tw
