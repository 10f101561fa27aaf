// The Tensor Memory Accelerator: asynchronous copies of boxes between global and shared memory.
#pragma once

#include "include/barrier.cuh"
#include "include/l2.cuh"

namespace tw {

// Encoded by the driver. It must stay in the kernel's __grid_constant__ parameters.
struct alignas(128) TensorMap {
  uint8_t opaque[128];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

// A box's first element in a batch of matrices.
struct TmaCoord {
  int col, row, inner_batch, outer_batch;
};

// Elements outside the tensor arrive as zeros, and count towards the barrier's bytes like any others.
__device__ inline void tma_load(void* box, const TensorMap& map, TmaCoord at, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch), "r"(full.address())
      : "memory");
}

__device__ inline void tma_load(void* box, const TensorMap& map, TmaCoord at, Barrier& full,
                                L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch), "r"(full.address()),
      "l"(policy.bits)
      : "memory");
}

// Brings a box only as far as L2. Like prefetch_l2, it may come before pdl_wait().
__device__ inline void tma_prefetch(const TensorMap& map, TmaCoord at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.col),
               "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch)
               : "memory");
}

// Reads L2 once, and writes to the same box and barrier in each block whose rank is set in `blocks`.
__device__ inline void tma_multicast(void* box, const TensorMap& map, TmaCoord at, Barrier& full,
                                     uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch), "r"(full.address()),
      "h"(blocks)
      : "memory");
}

// As tma_load, but for 2-CTA MMAs: the bytes count on the same barrier of the cluster's first block.
__device__ inline void tma_load_2cta(void* box, const TensorMap& map, TmaCoord at, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch),
      "r"(peer_address(&full, 0))
      : "memory");
}

__device__ inline void tma_load_2cta(void* box, const TensorMap& map, TmaCoord at, Barrier& full,
                                     L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch),
      "r"(peer_address(&full, 0)), "l"(policy.bits)
      : "memory");
}

// Elements outside the tensor are dropped, but only in units of 16 bytes.
__device__ inline void tma_store(const void* box, const TensorMap& map, TmaCoord at) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
                   shared_address(box)),
               "l"(&map), "r"(at.col), "r"(at.row), "r"(at.inner_batch), "r"(at.outer_batch)
               : "memory");
}

__device__ inline void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but this thread's last kPending groups of stores have read their shared memory.
template <int kPending>
__device__ void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Returns once all but this thread's last kPending groups of stores have reached global memory.
template <int kPending>
__device__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// TMA and tensor cores reach shared memory through a path of their own. Each thread that wrote to it runs
// this before the sync that hands it over.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace tw
