// The rings on either side of Blackwell's tensor cores: of stages, and of accumulators in TMEM.
#pragma once

#include "mma/tcgen05_pipeline.cuh"

namespace tw {

// The tensor cores fill one accumulator while the consumers empty another.
template <int kAccumulators, class Mma>
class AccumulatorRing {
  using Group = typename Mma::Group;

 public:
  using Cursor = PipelineState<kAccumulators>;

  __device__ void init(int consumer_warps) {
    for (int accumulator = 0; accumulator < kAccumulators; ++accumulator) {
      summed_[accumulator].init(1);
      read_[accumulator].init(consumer_warps * Group::kBlocks);
    }
    if constexpr (Group::kBlocks > 1) partner_done_.init(1);
  }

  __device__ void allocate() { Group::template allocate<allocated_columns()>(first_column_); }

  // Like `await`, this returns the accumulator's address. Its fence is the one after the wait for a stage.
  __device__ uint32_t acquire(Cursor cursor) {
    const uint32_t sums = address(cursor);
    read_[cursor.stage].wait(cursor.phase ^ 1);
    return sums;
  }

  __device__ void commit(Cursor cursor) { Group::commit(summed_[cursor.stage]); }

  __device__ uint32_t await(Cursor cursor) {
    const uint32_t sums = address(cursor);
    summed_[cursor.stage].wait(cursor.phase);
    tmem_fence_after_sync();
    return sums;
  }

  // Called by a whole warp, whose loads must have completed.
  __device__ void release(Cursor cursor) {
    tmem_fence_before_sync();
    if (!elect_one()) return;
    if constexpr (Group::kBlocks == 1) {
      read_[cursor.stage].arrive();
    } else {
      read_[cursor.stage].arrive_at(0);
    }
  }

  // By the warp that allocated. Only the leader hears when the consumers have ended, so it tells its peer.
  // First the peer reports: its allocation signals the leader, which with no tile could have exited by then.
  __device__ void deallocate(Cursor cursor) {
    if (Group::leads()) {
#pragma unroll 1
      for (int accumulator = 0; accumulator < kAccumulators; ++accumulator, cursor.advance()) acquire(cursor);
    }
    if constexpr (Group::kBlocks > 1) {
      if (!Group::leads() && elect_one()) partner_done_.arrive_at(0);
      partner_done_.wait(0);
      if (Group::leads() && elect_one()) partner_done_.arrive_at(1);
    }
    Group::template deallocate<allocated_columns()>(first_column_);
  }

 private:
  static __device__ constexpr int allocated_columns() {
    int columns = 32;
    while (columns < kAccumulators * Mma::kN) columns *= 2;
    return columns;
  }

  __device__ uint32_t address(Cursor cursor) const { return first_column_ + cursor.stage * Mma::kN; }

  Barrier summed_[kAccumulators], read_[kAccumulators], partner_done_;
  uint32_t first_column_;
};

}  // namespace tw
