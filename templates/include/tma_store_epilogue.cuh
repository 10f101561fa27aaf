// Writes accumulators out through shared memory and TMA, while the producer loads the next tile.
#pragma once

#include "include/tma.cuh"
#include "include/work.cuh"

// Stores four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ inline void store_matrices(uint32_t address, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m0),
               "r"(m1), "r"(m2), "r"(m3)
               : "memory");
}

// A warp holds strips of 16 whole rows, and sends them box by box through buffers of its own. So no warp
// waits for another, and the buffers are small enough to leave room for one more stage.
template <class Args, class Box, int kBuffers>
class TmaStoreEpilogue {
 public:
  struct WarpShared {
    Box buffers[kBuffers];
  };

  __device__ explicit TmaStoreEpilogue(const Args& args) : args_(args) {}

  __device__ void prefetch() const { args_.c.prefetch(); }

  // `strip` is the warp's 16 rows from `row` on: four values for each eight columns, as MMA leaves them.
  template <int kValues>
  __device__ void store(WarpShared& shared, const float (&strip)[kValues], const Work& work, int row) {
#pragma unroll
    for (int col = 0; col < 2 * kValues; col += Box::kCols) {
      Box& box = shared.buffers[next_buffer_];
      next_buffer_ = (next_buffer_ + 1) % kBuffers;

      // Only the lane that issued a store can wait for it.
      if (elect_one()) tma_await_store_reads<kBuffers - 1>();
      __syncwarp();
      fill(box, strip + col / 2);
      publish_to_async_proxy();
      __syncwarp();
      if (elect_one()) {
        tma_store(&box, args_.c, {work.col + col, work.row + row, work.inner_batch, work.outer_batch});
        tma_commit_stores();
      }
    }
  }

  // A block's shared memory goes to another as soon as it exits.
  __device__ void finish() const {
    if (elect_one()) tma_await_store_reads<0>();
  }

 private:
  static __device__ void fill(Box& box, const float* values) {
    using Element = typename Box::Element;
#pragma unroll
    for (int col = 0; col < Box::kCols; col += 16, values += 8) {
      store_matrices(box.address(lane_index() % 16, col + lane_index() / 16 * 8),
                     Element::pack(values[0], values[1]), Element::pack(values[2], values[3]),
                     Element::pack(values[4], values[5]), Element::pack(values[6], values[7]));
    }
  }

  const Args& args_;
  uint32_t next_buffer_ = 0;
};
