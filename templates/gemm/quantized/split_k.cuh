// Adds up the splits of K before the epilogue, and always in their order, so that any op's epilogue serves. A
// block that has a split has no other tile.
//
// From sm_90 on the splits are a cluster, and each warp's sums go to the same warp of one of its blocks.
//
//   Every warp   Waits on                   Signals, by reaching the barrier
//   -----------  -------------------------  -----------------------------------------------------------------
//   at its end   the cluster's barrier      its sums lie in the first stage, which the main loop has left
//   before exit  the cluster's barrier      it has read its peers' sums, so their blocks may exit
//
// Older GPUs leave the sums in the workspace. The kernel is then launched again with a block for each tile,
// which skips the main loop.
#pragma once

#include "include/cluster.cuh"
#include "include/shared_access.cuh"

namespace tw {

// A lane has `tokens` or fewer from its first on, in steps of eight. Says whether this warp now has the
// totals.
template <int kThreads, class Args, int kSteps, int kFragments>
__device__ bool add_up_splits(const Args& args, float4 (&sums)[kSteps][kFragments], int tokens) {
  const auto write_to = [&](float4* vectors) {
#pragma unroll
    for (int i = 0; i < kSteps * kFragments; ++i) {
      if (8 * (i / kFragments) < tokens)
        vectors[i * kThreads + threadIdx.x] = sums[i / kFragments][i % kFragments];
    }
  };
  const auto add_up = [&](int splits, auto load) {
#pragma unroll
    for (int i = 0; i < kSteps * kFragments; ++i) sums[i / kFragments][i % kFragments] = {};
    // Few tokens leave few loads in flight, so two splits go at a time.
#pragma unroll 1
    for (int first = 0; first < splits; first += 2) {
      float4 parts[2][kSteps][kFragments];
#pragma unroll
      for (int i = 0; i < 2 * kSteps * kFragments; ++i) {
        const int split = first + i / (kSteps * kFragments), step = i / kFragments % kSteps;
        const bool exists = split < splits && 8 * step < tokens;
        parts[split - first][step][i % kFragments] =
            exists ? load(split, i % (kSteps * kFragments) * kThreads + threadIdx.x) : float4{};
      }
#pragma unroll
      for (int i = 0; i < 2 * kSteps * kFragments; ++i) {
        float4& own = sums[i / kFragments % kSteps][i % kFragments];
        const float4 part = parts[i / (kSteps * kFragments)][i / kFragments % kSteps][i % kFragments];
        own = {own.x + part.x, own.y + part.y, own.z + part.z, own.w + part.w};
      }
    }
  };

  const FastDivmod& splits = args.scheduler.splits;
#if __CUDA_ARCH__ >= 900
  if (splits.value == 1) return true;
  float4* const vectors = &dynamic_shared<float4>();
  write_to(vectors);
  cluster_sync();
  if (splits.divide(warp_index()).remainder != cluster_rank()) return false;
  add_up(splits.value,
         [&](int split, int index) { return load_from_peer(peer_address(vectors + index, split)); });
#else
  constexpr int64_t kBlockVectors = kSteps * kFragments * kThreads;
  float4* const vectors = reinterpret_cast<float4*>(args.product.partial_sums);
  if (splits.value > 1) return write_to(vectors + blockIdx.x * kBlockVectors), false;
  if (const int added = args.product.added_splits)
    add_up(added, [&](int split, int index) {
      return vectors[(blockIdx.x * added + split) * kBlockVectors + index];
    });
#endif
  return true;
}

template <class Args>
__device__ void outlive_peers(const Args& args) {
#if __CUDA_ARCH__ >= 900
  if (args.scheduler.splits.value > 1) cluster_sync_relaxed();
#endif
}

}  // namespace tw
