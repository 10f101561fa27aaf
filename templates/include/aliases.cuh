// The library's names as release 0.1 spelt them, with no namespace. The generator includes this first in
// every template of a KERNELS= folder, so that one written for that release still builds. Our kernels never
// use it.
#pragma once

#include "include/elements.cuh"
#include "include/shared_access.cuh"
#include "include/tile.cuh"
#include "include/tma.cuh"

// One by one: `using namespace` would let a newer name clash with one of the user's own.
using tw::Barrier, tw::TensorMap, tw::FastDivmod;
using tw::Bfloat16, tw::Float16, tw::Float32, tw::Float8E4m3fn;
using tw::cluster_rank, tw::cluster_sync_relaxed, tw::ClusterShape, tw::peer_address;
using tw::dynamic_shared, tw::load_shared, tw::shared_address, tw::store_shared;
using tw::elect_one, tw::lane_index, tw::warp_index;
using tw::kWarpgroupThreads, tw::kWarpgroupWarps, tw::kWarpThreads;
using tw::Major, tw::MatmulStage, tw::OperandTile, tw::SharedTile;
using tw::tma_load, tw::tma_multicast, tw::tma_store;

using Corner = tw::TmaCoord;
using Divisor = tw::FastDivmod;

__device__ inline void await_previous_kernel() {
  tw::pdl_wait();
  tw::pdl_launch_dependents();
}

__device__ inline void publish_barriers() { tw::fence_barrier_init(); }
__device__ inline void publish_to_async_proxy() { tw::fence_proxy_async(); }
__device__ inline void tma_commit_stores() { tw::tma_store_commit(); }

template <int kPending>
__device__ void tma_await_store_reads() {
  tw::tma_store_wait_read<kPending>();
}

template <int kPending>
__device__ void tma_await_stores() {
  tw::tma_store_wait<kPending>();
}

// Only a macro can give a class's member a second name from outside.
#define arrive_expecting arrive_and_expect_tx
#define wait_for_peers wait_cluster
#define panels atoms
#define kPanels kAtoms
#define kPanelCols kAtomCols
#define kPanelBytes kAtomBytes
