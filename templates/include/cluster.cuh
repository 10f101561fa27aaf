// Thread-block clusters: blocks that run together and can reach each other's shared memory.
#pragma once

#include "include/prelude.cuh"

namespace tw {

__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where the block of that rank keeps what this block keeps at `pointer`.
__device__ inline uint32_t peer_address(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Writes to a block's shared memory, and counts the bytes on an mbarrier there. Both are peer addresses.
__device__ inline void st_async(uint32_t address, float value, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(address),
               "f"(value), "r"(barrier)
               : "memory");
}

__device__ inline float4 load_from_peer(uint32_t address) {
  float4 chunk;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(chunk.x), "=f"(chunk.y), "=f"(chunk.z), "=f"(chunk.w)
               : "r"(address)
               : "memory");
  return chunk;
}

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Orders no memory by itself: a releasing arrival would cost a GPU-wide fence.
__device__ inline void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A cluster that computes kRows x kCols adjacent tiles, ranked down the columns.
template <int kRows_, int kCols_>
struct ClusterShape {
  static constexpr int kRows = kRows_, kCols = kCols_, kSize = kRows * kCols;

  static __device__ int row() { return kRows == 1 ? 0 : cluster_rank() % kRows; }
  static __device__ int col() { return kCols == 1 ? 0 : cluster_rank() / kRows; }

  // One bit per rank: the blocks that need the same tile of A, and of B.
  static __device__ uint16_t same_row() { return ((1 << kSize) - 1) / ((1 << kRows) - 1) << row(); }
  static __device__ uint16_t same_col() { return ((1 << kRows) - 1) << (col() * kRows); }
};

}  // namespace tw
