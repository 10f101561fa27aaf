// The GEMM main loop on Blackwell. A block is persistent and warp-specialised. Its accumulators live in
// tensor memory (TMEM), so one thread issues every MMA, and the consumers read a finished tile out of one
// accumulator while the tensor cores fill another. There are two pipelines: of stages, and of accumulators.
//
//   Role      Warps            Waits on                 Signals
//   --------  ---------------  -----------------------  ----------------------------------------------------
//   setup     one thread, and                           initialises every mbarrier and allocates TMEM. Then
//             the MMA warp                              the block syncs
//   producer  the first ones   stage empty              stage full: TMA counts the stage's bytes in
//   MMA warp  the last of the  accumulator empty, then  stage empty, then accumulator full. Both by
//             leading warps    each stage full          tcgen05.commit, so only when the MMAs have ended
//   consumer  the others       accumulator full         accumulator empty, once its TMEM loads have ended
//   teardown  the MMA warp     every accumulator empty  with 2-CTA, `peer_done` both ways. Then frees TMEM
//
// With 2-CTA MMAs, the two blocks of a cluster share a tile, and only the first, the leader, issues MMAs.
// Both blocks signal the leader's barriers, and the leader's MMAs signal both blocks' barriers.
//
// The policies are those of wgmma_mainloop.cuh, since a TMEM load gives a warp the same fragment of 16 rows
// as wgmma does. Only the Product differs: it takes a tile from TMEM to the epilogue. The dense ones are at
// the end of this file.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "mma/tcgen05_pipeline.cuh"

namespace tw {

// With 2-CTA, a block has all the columns of its accumulator, but loads only half of B.
template <class A, class B, int kBlocks>
struct CtaGroupStage : MatmulStage<A, B> {
  static constexpr int kTileN = kBlocks * B::kExtentMN;
};

template <int kLeadingWarps_, int kConsumers_, int kBlocksPerSm_>
struct Tcgen05Roles {
  static constexpr int kLeadingWarps = kLeadingWarps_, kMmaWarp = kLeadingWarps - 1;
  static constexpr int kConsumers = kConsumers_, kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (kLeadingWarps + kConsumerWarps) * kWarpThreads;
  static constexpr int kBlocksPerSm = kBlocksPerSm_;
  static_assert(kLeadingWarps % kWarpgroupWarps == 0, "a consumer's number decides its quarter of TMEM");

  // A warp can reach one quarter of TMEM's lanes. Each quarter has a quarter of the tile's rows, in its first
  // lanes, and each consumer warp takes one fragment of them.
  static __device__ int fragment_row(uint32_t warp) {
    return (warp % kWarpgroupWarps * kConsumers + warp / kWarpgroupWarps) * kFragmentRows;
  }

  static __device__ uint32_t fragment_lane(uint32_t warp) {
    return first_tmem_lane(warp) + warp / kWarpgroupWarps * kFragmentRows;
  }
};

// The pipeline of accumulators in TMEM, whose producer is the MMA warp. Both waits return the accumulator's
// address.
template <int kAccumulators, class Mma>
class AccumulatorPipeline {
  using Group = typename Mma::Group;

 public:
  using State = PipelineState<kAccumulators>;

  __device__ void init(int consumer_warps) {
    for (int accumulator = 0; accumulator < kAccumulators; ++accumulator) {
      full_[accumulator].init(1);
      empty_[accumulator].init(consumer_warps * Group::kBlocks);
    }
    if constexpr (Group::kBlocks > 1) peer_done_.init(1);
  }

  __device__ void allocate() { Group::template allocate<allocated_columns()>(first_column_); }

  // It needs no fence of its own: the wait for a stage follows, and has one.
  __device__ uint32_t producer_acquire(State state) {
    const uint32_t acc = address(state);
    empty_[state.stage].wait(state.phase ^ 1);
    return acc;
  }

  __device__ void producer_commit(State state) { Group::commit(full_[state.stage]); }

  __device__ uint32_t consumer_wait(State state) {
    const uint32_t acc = address(state);
    full_[state.stage].wait(state.phase);
    tmem_fence_after_sync();
    return acc;
  }

  // Called by a whole warp, whose loads must have completed.
  __device__ void consumer_release(State state) {
    tmem_fence_before_sync();
    if (!elect_one()) return;
    if constexpr (Group::kBlocks == 1) {
      empty_[state.stage].arrive();
    } else {
      empty_[state.stage].arrive_at(0);
    }
  }

  // Called by the warp that allocated. Only the leader hears when the consumers have ended, so it tells its
  // peer. It first waits for word from the peer: a 2-CTA allocation signals the leader, and a leader with no
  // tile could otherwise have exited before that.
  __device__ void deallocate(State state) {
    if (Group::leads()) {
#pragma unroll 1
      for (int i = 0; i < kAccumulators; ++i, state.advance()) producer_acquire(state);
    }
    if constexpr (Group::kBlocks > 1) {
      if (!Group::leads() && elect_one()) peer_done_.arrive_at(0);
      peer_done_.wait(0);
      if (Group::leads() && elect_one()) peer_done_.arrive_at(1);
    }
    Group::template deallocate<allocated_columns()>(first_column_);
  }

 private:
  // TMEM is allocated in powers of two.
  static __device__ constexpr int allocated_columns() {
    int columns = 32;
    while (columns < kAccumulators * Mma::kN) columns *= 2;
    return columns;
  }

  __device__ uint32_t address(State state) const { return first_column_ + state.stage * Mma::kN; }

  Barrier full_[kAccumulators], empty_[kAccumulators], peer_done_;
  uint32_t first_column_;
};

template <class Roles, int kStages, int kAccumulators, class Mma, class Scheduler, class Loader,
          class Product, class Epilogue>
class Tcgen05Mainloop {
  using Stage = typename Loader::Stage;
  using Group = typename Mma::Group;
  static_assert(Loader::kWarps <= Roles::kMmaWarp);
  static_assert(Stage::kTileM == Roles::kConsumerWarps * kFragmentRows);

 public:
  struct Shared {
    Stage stages[kStages];
    typename Epilogue::Buffers buffers;
    Tcgen05Pipeline<kStages, Group> pipeline;
    AccumulatorPipeline<kAccumulators, Mma> accumulators;
    Barrier epilogue;  // only cluster split-K uses it: see gemm/epilogue/cluster_reduce.cuh
  };

  static __device__ void run(Scheduler scheduler, Loader loader, Product product, Epilogue epilogue) {
    Shared& shared = dynamic_shared<Shared>();
    const int warp = warp_index();

    if (warp == 0 && elect_one()) {
      loader.prefetch();
      epilogue.init(shared.epilogue);
      shared.pipeline.init(Loader::kArrivals);
      shared.accumulators.init(Roles::kConsumerWarps);
      fence_barrier_init();
    }
    if constexpr (Group::kBlocks > 1 || Epilogue::kUsesDsmem) {
      __syncwarp();
      cluster_sync_relaxed();
    }
    // TMEM is taken before the next kernel may start. Otherwise that kernel could take it first, and hold it
    // while it waited for this one to end.
    if (warp == Roles::kMmaWarp) shared.accumulators.allocate();
    __syncthreads();
    if (warp == 0 && elect_one()) loader.prefetch_weights(scheduler);
    __syncwarp();  // or the other lanes could reach the wait first, and hold the warp there
    pdl_wait();
    pdl_launch_dependents();

    if (warp < Roles::kLeadingWarps) {
      if constexpr (Product::kNeedsRegisters) setmaxnreg_dec<kLeadingRegisters>();
      if (warp == Roles::kMmaWarp) {
        multiply(shared, scheduler);
      } else if (warp < Loader::kWarps && Loader::takes_part(warp)) {
        produce(shared, scheduler, loader, warp);
      }
    } else {
      if constexpr (Product::kNeedsRegisters) setmaxnreg_inc<kConsumerRegisters>();
      Consumer consumer(shared, epilogue, warp - Roles::kLeadingWarps);
      for (Work work; scheduler.next(work);) product.deliver(consumer, work);
      epilogue.finish();
    }
  }

 private:
  // One warpgroup of 40 registers a thread and two of 232 add up to what the three start with.
  static constexpr int kLeadingRegisters = 40, kConsumerRegisters = 232;
  static_assert(!Product::kNeedsRegisters || (Roles::kLeadingWarps == 4 && Roles::kConsumers == 2));

  // Runs up to kStages k-blocks ahead of the MMAs. With several warps, each stage belongs to one of them,
  // which sees every phase of its barrier and so cannot be misled by parity.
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

  // The whole warp runs this loop, so that addresses stay in the uniform registers from which MMAs take them.
  static __device__ void multiply(Shared& shared, Scheduler& scheduler) {
    PipelineState<kStages> stage;
    PipelineState<kAccumulators> accumulator;
    for (Work work; Group::leads() && scheduler.next(work);) {
      // An accumulator holds a whole tile, or a single k-block if the Product adds those up itself.
      const int k_blocks = Product::kPromotes ? 1 : work.k_blocks;
#pragma unroll 1
      for (int done = 0; done < work.k_blocks; done += k_blocks, accumulator.advance()) {
        const uint32_t acc = shared.accumulators.producer_acquire(accumulator);
        // The first k-block overwrites the accumulator, which saves clearing it.
#pragma unroll 1
        for (int i = 0; i != k_blocks; ++i, stage.advance())
          issue_k_block(shared, stage, acc, Mma::kN - work.spare_cols, i != 0);
        if (elect_one()) shared.accumulators.producer_commit(accumulator);
      }
    }
    shared.accumulators.deallocate(accumulator);
  }

  static __device__ void issue_k_block(Shared& shared, PipelineState<kStages> state, uint32_t acc, int cols,
                                       bool accumulate) {
    const uint32_t start = descriptor_start(shared.stages) + state.stage * (sizeof(Stage) / kDescriptorUnit);
    const OperandDescriptor<typename Stage::A> a(start, 0);
    const OperandDescriptor<typename Stage::B> b(start, sizeof(typename Stage::A));
    shared.pipeline.consumer_wait(state);
    if (!elect_one()) return;
#pragma unroll
    for (int k = 0; k < Stage::kTileK; k += Mma::kK)
      Mma::issue(acc, a.at(0, k), b.at(0, k), accumulate || k > 0, cols);
    shared.pipeline.consumer_release(state);
  }

  // A consumer warp as its Product sees it: its fragment of each accumulator in turn, and the epilogue.
  class Consumer {
   public:
    __device__ Consumer(Shared& shared, Epilogue& epilogue, uint32_t warp)
        : shared_(shared), epilogue_(epilogue), warp_(warp) {}

    __device__ int row() const { return Roles::fragment_row(warp_); }

    // Returns the TMEM address of the fragment's first column.
    __device__ uint32_t wait() {
      return shared_.accumulators.consumer_wait(state_) + tmem_offset(Roles::fragment_lane(warp_), 0);
    }

    __device__ void release() {
      shared_.accumulators.consumer_release(state_);
      state_.advance();
    }

    __device__ void begin(const Work& pass) { epilogue_.begin(pass); }

    template <int kValues>
    __device__ void store(const float (&fragments)[1][kValues], const Work& pass) {
      epilogue_.template store<kFragmentRows>(shared_.buffers, shared_.epilogue, fragments, pass, warp_,
                                              row());
    }

   private:
    Shared& shared_;
    Epilogue& epilogue_;
    const uint32_t warp_;
    PipelineState<kAccumulators> state_;
  };
};

// A Product gives the epilogue kPassCols columns at a time, each pass as if it were a narrower tile. So the
// epilogue's code exists once, and is short.
__device__ inline Work from_column(Work work, int col) {
  work.col += col;
  return work;
}

struct NoScales {
  template <class Args>
  __device__ NoScales(const Args&, const Work&, int) {}

  template <int kValues>
  __device__ void apply(float (&)[kValues]) const {}
};

// The tensor cores accumulate the whole of K, in true float32 even for fp8.
template <class Args, int kTileN, int kPassCols, class Scales = NoScales>
class WholeProduct {
 public:
  static constexpr bool kPromotes = false, kNeedsRegisters = kPassCols > 128;

  __device__ explicit WholeProduct(const Args& args) : args_(args) {}

  template <class Consumer>
  __device__ void deliver(Consumer& consumer, const Work& work) const {
    const int cols = kTileN - work.spare_cols;
    uint32_t acc = 0;
#pragma unroll 1
    for (int col = 0; col < cols; col += kPassCols) {
      const Work pass = from_column(work, col);
      consumer.begin(pass);
      const Scales scales(args_, pass, consumer.row());
      if (col == 0) acc = consumer.wait();

      float fragments[1][kPassCols / 2];
      tmem_load_fragment(fragments[0], acc + col);
      tmem_wait_loads();
      fence_operand(fragments[0]);
      if (col + kPassCols >= cols) consumer.release();
      scales.apply(fragments[0]);
      consumer.store(fragments, pass);
    }
  }

 private:
  const Args& args_;
};

// For fp8 with float32 block scales, since the tensor cores can apply only powers of two. They sum each
// k-block alone, and the consumer scales it and adds it in registers while they sum the next. A k-block
// leaves TMEM kLoadCols columns at a time, with one load always in flight ahead of the additions.
template <class Args, int kTileN, int kPassCols, int kLoadCols, class Scales>
class PromotedTmemProduct {
  static constexpr int kValues = kTileN / 2, kPassValues = kPassCols / 2, kLoadValues = kLoadCols / 2;
  static constexpr int kLoads = kTileN / kLoadCols;

 public:
  static constexpr bool kPromotes = true, kNeedsRegisters = kTileN > 128;

  __device__ explicit PromotedTmemProduct(const Args& args) : args_(args) {}

  template <class Consumer>
  __device__ void deliver(Consumer& consumer, const Work& work) const {
    Scales next_scales(args_, work, consumer.row());
    float totals[kValues] = {};
#pragma unroll 1
    for (int left = work.k_blocks; left != 0; --left) {
      const auto scales = next_scales.products();
      if (left > 1) next_scales.fetch();
      add_k_block(totals, consumer, scales);
    }
    next_scales.finish(totals, work);

    // Registers cannot be indexed, so each pass has a branch that gathers its values.
#pragma unroll 1
    for (int col = 0; col < kTileN; col += kPassCols) {
      float fragments[1][kPassValues];
#pragma unroll
      for (int known = 0; known < kTileN; known += kPassCols) {
        if (known != col) continue;
#pragma unroll
        for (int i = 0; i < kPassValues; ++i) fragments[0][i] = totals[known / 2 + i];
      }
      const Work pass = from_column(work, col);
      consumer.begin(pass);
      consumer.store(fragments, pass);
    }
  }

 private:
  template <class Consumer>
  static __device__ void add_k_block(float (&totals)[kValues], Consumer& consumer,
                                     const typename Scales::Products& scales) {
    const uint32_t acc = consumer.wait();
    float partials[2][kLoadValues];
    tmem_load_fragment(partials[0], acc);
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      tmem_wait_loads();
      fence_operand(partials[load % 2]);
      if (load + 1 < kLoads) {
        tmem_load_fragment(partials[(load + 1) % 2], acc + (load + 1) * kLoadCols);
      } else {
        consumer.release();
      }
#pragma unroll
      for (int i = 0; i < kLoadValues; i += 2) {
        const int value = load * kLoadValues + i;
        scales.add_pair(totals + value, partials[load % 2] + i, value);
      }
    }
  }

  const Args& args_;
};

}  // namespace tw
