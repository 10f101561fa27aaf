// The multistage GEMM main loop, for mma.sync and for plain FMAs. No warp is specialised: each one loads,
// multiplies from fragments in its registers, and stores. One __syncthreads a k-block is the whole protocol.
//
//   Role        When              Waits on                         Signals, by reaching __syncthreads
//   ----------  ----------------  -------------------------------  ------------------------------------------
//   every warp  before it reads   its own copies into that stage,  its part of that stage has landed, and it
//               a stage           then __syncthreads. With TMA,    has read the stage before, which may now
//                                 next the stage's mbarrier        be filled again
//   every warp  after a tile's    all its own copies, then         it has read every stage. The last may now
//               last k-block      __syncthreads                    serve the epilogue, the rest the next tile
//
// Four policies make a kernel of it:
//
//   Scheduler  next(work) gives the block's next tile. Every warp walks the same sequence
//   Loader     copies k-blocks into stages: see MultistageLoader
//   Product    a warp's accumulators. It loads and multiplies a k-block in an even number of slices along K.
//              Or it decodes quantised weights, and takes a k-block whole
//   Epilogue   stores them, with kWarpBytes of shared memory for each warp to work in
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/prelude.cuh"

namespace tw {

// What a Loader has unless it says otherwise. It must add:
//
//   begin(work)                starts on a tile
//   fetch(stage, part, parts)  starts one part of the next k-block's copies to the stage at that address
//   commit(stage)              ends that k-block
template <class Stage, int kStages>
struct MultistageLoader {
  struct Shared {
    Stage stages[kStages];
  };

  // Runs before pdl_wait().
  template <class Scheduler>
  __device__ void init(const Scheduler&) {}

  // Returns once this thread is done with all but the last kPending k-blocks that it committed.
  template <int kPending>
  __device__ void wait_before_sync() {}

  // Returns once the oldest k-block has landed, if that takes more than the block's barrier.
  __device__ void wait_after_sync() {}
};

template <int kStages, class Scheduler, class Loader, class Product, class Epilogue>
class MmaSyncMainloop {
  using Stage = typename Product::Stage;
  static constexpr uint32_t kStageBytes = sizeof(Stage);
  static_assert(kStages >= 2);
  static_assert(Product::kThreads / kWarpThreads * Epilogue::kWarpBytes <= kStageBytes);

 public:
  using Shared = typename Loader::Shared;

  // A tile's first k-blocks go to all stages but the last. They are on their way while the last stage serves
  // the epilogue of the tile before.
  static __device__ void run(Scheduler scheduler, Loader loader, Product product, Epilogue epilogue) {
    const uint32_t scratch = last_stage() + warp_index() * Epilogue::kWarpBytes;
    loader.init(scheduler);
    pdl_wait();
    pdl_launch_dependents();

    Work next;
    for (bool has_work = start(scheduler, loader, next); has_work;) {
      const Work work = next;
      multiply(loader, product, work);
      has_work = start(scheduler, loader, next);
      if (product.holds_result()) epilogue.store(scratch, product, work);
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

  static __device__ uint32_t after(uint32_t stage) {
    return stage == last_stage() ? first_stage() : stage + kStageBytes;
  }

  static __device__ void multiply(Loader& loader, Product& product, const Work& work) {
    product.begin(work);
    if constexpr (Product::kDecodes) {
      product.with_decoder([&](auto decoding) { multiply_whole(loader, decoding, work.k_blocks); });
    } else {
      multiply_in_slices(loader, product, work.k_blocks);
    }
    loader.template wait_before_sync<0>();
    __syncthreads();
    product.end(work);
  }

  // Decoding is bound by issue slots and not by latency, and fragments that crossed the barrier would cost
  // moves.
  template <class Decoding>
  static __device__ void multiply_whole(Loader& loader, Decoding& decoding, int k_blocks) {
    uint32_t reading = first_stage(), filling = last_stage();
    loader.expect(decoding);
#pragma unroll 1
    do {
      wait_for_k_block(loader);
      loader.fetch(filling, 0, 1);
      loader.commit(filling);
      decoding.multiply(reading);
      filling = reading;
      reading = after(reading);
    } while (--k_blocks != 0);
  }

  // Each slice's fragments are loaded while the one before is multiplied. So a stage has been read by the
  // start of its last slice, and the k-block's one barrier goes there, with MMAs at hand to cover it.
  static __device__ void multiply_in_slices(Loader& loader, Product& product, int k_blocks) {
    constexpr int kSlices = Product::kSlices;
    // Spread over two slices, copies do not fill the load unit's queue and stall the warp. But with two
    // stages they are due at the end of this k-block, and must start at once.
    constexpr int kFetchParts = kStages == 2 || kSlices == 2 ? 1 : 2;
    static_assert(kSlices % 2 == 0);
    typename Product::Fragments fragments[2];
    uint32_t reading = first_stage(), filling = last_stage();

    wait_for_k_block(loader);
    product.load(fragments[0], reading, 0);
#pragma unroll 1
    do {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          loader.commit(filling);
          filling = reading;
          reading = after(reading);
          wait_for_k_block(loader);
        }
        product.load(fragments[(slice + 1) % 2], reading, (slice + 1) % kSlices);
        if (slice < kFetchParts) loader.fetch(filling, slice, kFetchParts);
        product.multiply(fragments[slice % 2], slice);
      }
    } while (--k_blocks != 0);
  }

  // kStages - 1 k-blocks have been committed, and this waits for the oldest.
  static __device__ void wait_for_k_block(Loader& loader) {
    loader.template wait_before_sync<kStages - 2>();
    __syncthreads();
    loader.wait_after_sync();
  }
};

}  // namespace tw
