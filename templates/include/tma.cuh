// The Tensor Memory Accelerator: asynchronous copies of boxes between global and shared memory.
#pragma once

#include "include/barrier.cuh"

// Encoded by the driver. It must stay in the kernel's __grid_constant__ parameters.
struct alignas(128) TensorMap {
  uint8_t opaque[128];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

// A box's first element in a batch of matrices.
struct Corner {
  int col, row, inner_batch, outer_batch;
};

// Elements outside the tensor arrive as zeros, and count towards the barrier's bytes like any others.
__device__ inline void tma_load(void* box, const TensorMap& map, Corner at, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch), "r"(full.address())
      : "memory");
}

// Reads L2 once, and writes to the same box and barrier in each block whose rank is set in `blocks`.
__device__ inline void tma_multicast(void* box, const TensorMap& map, Corner at, Barrier& full,
                                     uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch), "r"(full.address()),
      "h"(blocks)
      : "memory");
}

// Elements outside the tensor are dropped, but only in units of 16 bytes.
__device__ inline void tma_store(const void* box, const TensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
                   shared_address(box)),
               "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch)
               : "memory");
}

__device__ inline void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but this thread's last kPending groups of stores have read their shared memory.
template <int kPending>
__device__ void tma_await_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Returns once all but this thread's last kPending groups of stores have reached global memory.
template <int kPending>
__device__ void tma_await_stores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// TMA and tensor cores reach shared memory through a path of their own. Each thread that wrote to it runs
// this before the sync that hands it over.
__device__ inline void publish_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
