// The matmul main loop on Blackwell: some warps load, one issues MMAs, and the consumers take finished sums
// out of TMEM while the tensor cores go on with the next tile.
//
//   Scheduler  next(work) gives the block's next tile; every warp walks the same sequence
//   Loader     fills a Stage, and owns the ring's arrival count
//   Product    takes a tile's sums from TMEM to the epilogue: see tcgen05_products.cuh
//   Epilogue   takes a warp's strip of 16 rows, some columns at a time
//
// Strips leave TMEM in the layout that wgmma gives them, so the policies of wgmma_loop.cuh serve here too.
#pragma once

#include "gemm/loader/producer.cuh"
#include "gemm/scheduler/work.cuh"
#include "gemm/tcgen05_pipeline.cuh"

namespace tw {

// A block of a pair has all the columns of the tile's sums, but only half of B.
template <class A, class B, int kBlocks>
struct GroupStage : MatmulStage<A, B> {
  static constexpr int kTileN = kBlocks * B::kExtentMN;
};

// The leading warps load, but for the last, which issues the MMAs. Each of the others consumes one strip.
template <int kLeadingWarps_, int kConsumers_, int kBlocksPerSm_>
struct Tcgen05Roles {
  static constexpr int kLeadingWarps = kLeadingWarps_, kIssuingWarp = kLeadingWarps - 1;
  static constexpr int kConsumers = kConsumers_, kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (kLeadingWarps + kConsumerWarps) * kWarpThreads;
  static constexpr int kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kStripRows = 16;
  static_assert(kLeadingWarps % kWarpgroupWarps == 0, "a consumer's number decides its quarter of TMEM");

  // Each quarter of TMEM has a quarter of the tile's rows, in its first lanes.
  static __device__ int strip_row(uint32_t warp) {
    return (warp % kWarpgroupWarps * kConsumers + warp / kWarpgroupWarps) * kStripRows;
  }

  static __device__ uint32_t strip_lane(uint32_t warp) {
    return first_tmem_lane(warp) + warp / kWarpgroupWarps * kStripRows;
  }
};

template <class Roles, int kStages, int kAccumulators, class Mma, class Scheduler, class Loader,
          class Product, class Epilogue>
class Tcgen05Loop {
  using Stage = typename Loader::Stage;
  using Group = typename Mma::Group;
  using Accumulators = AccumulatorRing<kAccumulators, Mma>;
  static_assert(kWarpsTakingTurns<Loader> <= Roles::kIssuingWarp);
  static_assert(Stage::kTileM == Roles::kConsumerWarps * Roles::kStripRows);

 public:
  struct Shared {
    Stage stages[kStages];
    typename Epilogue::Buffers buffers;
    Tcgen05Pipeline<kStages, Group> ring;
    Accumulators accumulators;
    Barrier epilogue;
  };

  static __device__ void run(Scheduler scheduler, Loader loader, Product product, Epilogue epilogue) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();

    if (warp == 0 && elect_one()) {
      loader.prefetch();
      epilogue.init(shared.epilogue);
      shared.ring.init(Loader::kArrivals);
      shared.accumulators.init(Roles::kConsumerWarps);
      fence_barrier_init();
    }
    if constexpr (Group::kBlocks > 1 || Epilogue::kReachesPeers) {
      __syncwarp();
      cluster_sync_relaxed();
    }
    // The next kernel may start only after this: it would hold TMEM while it waited for this one to end.
    if (warp == Roles::kIssuingWarp) shared.accumulators.allocate();
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();

    if (warp < Roles::kLeadingWarps) {
      if constexpr (Product::kNeedsRegisters) setmaxnreg_dec<kLeadingRegisters>();
      if (warp == Roles::kIssuingWarp) {
        multiply(shared, scheduler);
      } else if (warp < kWarpsTakingTurns<Loader> && Loader::takes_part(warp)) {
        produce(shared.stages, shared.ring, scheduler, loader, warp);
      }
    } else {
      if constexpr (Product::kNeedsRegisters) setmaxnreg_inc<kConsumerRegisters>();
      Consumer consumer(shared, epilogue, warp - Roles::kLeadingWarps);
      for (Work work; scheduler.next(work);) product.deliver(consumer, work);
      epilogue.finish();
    }
  }

 private:
  // Between them, what three warpgroups start with.
  static constexpr int kLeadingRegisters = 40, kConsumerRegisters = 232;
  static_assert(!Product::kNeedsRegisters || (Roles::kLeadingWarps == 4 && Roles::kConsumers == 2));

  // What a Product works with: one warp's strip of each accumulator in turn, and its way to the epilogue.
  class Consumer {
   public:
    __device__ Consumer(Shared& shared, Epilogue& epilogue, uint32_t warp)
        : shared_(shared), epilogue_(epilogue), warp_(warp) {}

    __device__ int row() const { return Roles::strip_row(warp_); }

    // Returns the address of the strip's first column.
    __device__ uint32_t await() {
      return shared_.accumulators.await(cursor_) + tmem_offset(Roles::strip_lane(warp_), 0);
    }

    __device__ void release() {
      shared_.accumulators.release(cursor_);
      cursor_.advance();
    }

    __device__ void begin(const Work& part) { epilogue_.begin(part); }

    template <int kValues>
    __device__ void store(const float (&strips)[1][kValues], const Work& part) {
      epilogue_.template store<Roles::kStripRows>(shared_.buffers, shared_.epilogue, strips, part, warp_,
                                                  row());
    }

   private:
    Shared& shared_;
    Epilogue& epilogue_;
    const uint32_t warp_;
    typename Accumulators::Cursor cursor_;
  };

  // The whole warp keeps count, so that addresses stay in the uniform registers from which MMAs take them.
  static __device__ void multiply(Shared& shared, Scheduler& scheduler) {
    PipelineState<kStages> stage;
    typename Accumulators::Cursor accumulator;
    for (Work work; Group::leads() && scheduler.next(work);) {
      const int steps = Product::kPromotes ? 1 : work.steps;
#pragma unroll 1
      for (int done = 0; done < work.steps; done += steps, accumulator.advance()) {
        const uint32_t sums = shared.accumulators.acquire(accumulator);
        // The first step overwrites the accumulator, which saves clearing it.
#pragma unroll 1
        for (int step = 0; step != steps; ++step, stage.advance()) issue_step(shared, stage, sums, step != 0);
        if (elect_one()) shared.accumulators.commit(accumulator);
      }
    }
    shared.accumulators.deallocate(accumulator);
  }

  static __device__ void issue_step(Shared& shared, PipelineState<kStages> cursor, uint32_t sums,
                                    bool accumulate) {
    const uint32_t start = descriptor_start(shared.stages) + cursor.stage * (sizeof(Stage) / kDescriptorUnit);
    const OperandDescriptor<typename Stage::A> a(start, 0);
    const OperandDescriptor<typename Stage::B> b(start, sizeof(typename Stage::A));
    shared.ring.consumer_wait(cursor);
    if (!elect_one()) return;
#pragma unroll
    for (int k = 0; k < Stage::kTileK; k += Mma::kK)
      Mma::issue(sums, a.at(0, k), b.at(0, k), accumulate || k > 0);
    shared.ring.consumer_release(cursor);
  }
};

}  // namespace tw
