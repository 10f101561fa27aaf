// The warp that feeds attention by TMA, and the shared memory that it fills.
#pragma once

#include "attention/scheduler.cuh"
#include "include/pipeline.cuh"
#include "include/shared_access.cuh"
#include "include/tma.cuh"

namespace tw {

// K and V have a ring each, since a tile of K is free a whole step before its tile of V. A task's
// queries take one lap of theirs.
template <class Q_, class K_, class V_, int kQueryTiles_, int kStages_, template <int> class RingOf>
struct AttentionStages {
  using Q = Q_;
  using K = K_;
  using V = V_;
  static constexpr int kStages = kStages_, kQueryTiles = kQueryTiles_;

  Q q[kQueryTiles];
  K k[kStages];
  V v[kStages];
  RingOf<kQueryTiles> q_ring;
  RingOf<kStages> k_ring, v_ring;
  Barrier ragged_v;

  // Where warps release the stages, and not MMAs, the rings need their number.
  template <class... Count>
  __device__ void init(Count... consumer_warps) {
    q_ring.init(1, consumer_warps...);
    k_ring.init(1, consumer_warps...);
    v_ring.init(1, consumer_warps...);
    ragged_v.init(1);
    fence_barrier_init();
  }
};

template <class Args, class Shared>
class Producer {
  using V = typename Shared::V;
  static constexpr int kTileN = V::kRows;

 public:
  __device__ Producer(const Args& args, Shared& shared) : args_(args), shared_(shared) {}

  // In the order of use: K runs a step ahead of V. The first K need not wait for the last task's Q to be
  // free.
  __device__ void load(const Task& task) {
    load_k(task, task.keys.begin);
#pragma unroll 1
    for (int tile = 0; tile < Shared::kQueryTiles; ++tile, q_cursor_.advance()) {
      const int query = query_row(args_, task, tile * Shared::Q::kRows).query;
      const TmaCoord queries{0, task.first_head, query, task.batch};
      load_tile(shared_.q[tile], args_.q, queries, shared_.q_ring.producer_acquire(q_cursor_));
    }
#pragma unroll 1
    for (int key = task.keys.begin; key < task.keys.end; key += kTileN) {
      if (key + kTileN < task.keys.end) load_k(task, key + kTileN);
      load_v(task, key);
    }
  }

  // Where MMAs release the stages, their signals must not outlive the block.
  __device__ void drain() {
    shared_.q_ring.producer_tail(q_cursor_);
    shared_.k_ring.producer_tail(k_cursor_);
    shared_.v_ring.producer_tail(v_cursor_);
  }

 private:
  __device__ void load_k(const Task& task, int key) {
    Barrier& full = shared_.k_ring.producer_acquire(k_cursor_);
    load_tile(shared_.k[k_cursor_.stage], args_.k, corner(task, key, args_.k_distinct), full);
    k_cursor_.advance();
  }

  // A masked key weighs 0, but 0 x NaN is NaN, and TMA fills in zeros only past the tensor's own end. So a
  // tile that reaches past kv_end stops here on its way, to have those rows cleared.
  __device__ void load_v(const Task& task, int key) {
    V& tile = shared_.v[v_cursor_.stage];
    Barrier& full = shared_.v_ring.producer_acquire(v_cursor_);
    v_cursor_.advance();
    const int valid_end = task.mask.valid().end;
    const bool is_ragged = valid_end < min(key + kTileN, args_.seq_k);
    load_tile(tile, args_.v, corner(task, key, args_.v_distinct), is_ragged ? shared_.ragged_v : full);
    if (!is_ragged) return;

    shared_.ragged_v.wait(ragged_cursor_.phase);
    ragged_cursor_.advance();
    clear_rows_from(tile, valid_end - key);
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) full.arrive();
  }

  // A swizzle moves nothing from one row to another.
  static __device__ void clear_rows_from(V& tile, int row) {
#pragma unroll 1
    for (int byte = V::offset(row, 0) + lane_index() * sizeof(uint4); byte < V::kAtomBytes;
         byte += kWarpThreads * sizeof(uint4)) {
#pragma unroll
      for (auto& atom : tile.atoms) store_shared(shared_address(atom) + byte, uint4{});
    }
  }

  // A tensor map cannot have a stride of 0, so a broadcast axis has one matrix and a coordinate of 0.
  static __device__ TmaCoord corner(const Task& task, int key, int2 distinct) {
    return {0, key, min(task.kv_head, distinct.x - 1), min(task.batch, distinct.y - 1)};
  }

  template <class Tile>
  static __device__ void load_tile(Tile& tile, const TensorMap& map, TmaCoord at, Barrier& full) {
    // An election waits for every lane, so none falls a lap behind, where a phase's parity would mislead it.
    if (!elect_one()) return;
    full.arrive_and_expect_tx(sizeof(Tile));
#pragma unroll
    for (int atom = 0; atom < Tile::kAtoms; ++atom, at.col += Tile::kAtomCols) {
      tma_load(tile.atoms[atom], map, at, full);
    }
  }

  const Args& args_;
  Shared& shared_;
  PipelineState<Shared::kQueryTiles> q_cursor_;
  PipelineState<1> ragged_cursor_;
  PipelineState<Shared::kStages> k_cursor_, v_cursor_;
};

}  // namespace tw
