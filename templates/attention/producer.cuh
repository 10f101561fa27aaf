// The producer of wgmma.cu.j2 and tcgen05.cu.j2. It waits on the `empty` barriers of Q, K and V, and
// completes their `full` barriers. tma_loader.cuh has the loads themselves.
#pragma once

#include "attention/tma_loader.cuh"

namespace tw::attention {

// `Operands` holds q[], k[] and v[], a pipeline for each, and ragged_v. K and V have a pipeline each, because
// a tile of K is free a whole step before its tile of V. The stages of Q's are one task's tiles.
template <class Args, class Operands, int kWarps>
class Producer {
  using K = typename Operands::KTile;
  using V = typename Operands::VTile;
  static constexpr int kQueryTiles = sizeof(Operands::q) / sizeof(Operands::q[0]);
  static constexpr int kStages = sizeof(Operands::k) / sizeof(K);
  static_assert(K::kAtoms >= V::kAtoms && K::kAtomBytes == V::kAtomBytes);

 public:
  using Loader = KvLoader<Args, K, kWarps>;

  __device__ Producer(const Args& args, Operands& operands, int warp)
      : args_(args), operands_(operands), loader_(args, operands.ragged_v, warp), loads_q_(warp == 0) {}

  // Tiles are loaded in the order of their use, so K runs a step ahead of V. The first K goes before Q, whose
  // buffer the previous task may still be using.
  __device__ void load(const Task& task) {
#pragma unroll 1
    for (int k_key = task.keys.begin, v_key = k_key; v_key < task.keys.end;) {
      const bool is_v = k_key >= task.keys.end || k_key > v_key + K::kRows;
      // With two stages, a V's buffer is free only once the consumers have the V before it. The last V has no
      // K before it, whose load would hand that one over.
      if (kStages == 2 && v_key > task.keys.begin && v_key + K::kRows >= task.keys.end) loader_.flush();
      void* tile = is_v ? static_cast<void*>(&operands_.v[v_state_.stage]) : &operands_.k[k_state_.stage];
      Barrier& full = is_v ? acquire_v() : acquire_k();
      loader_.load(tile, is_v ? V::kAtoms : K::kAtoms, task, is_v ? v_key : k_key, is_v, is_v, full);
      if (loads_q_ && k_key == task.keys.begin) load_queries(task);
      v_key += is_v ? K::kRows : 0;
      k_key += is_v ? 0 : K::kRows;
    }
    loader_.flush();
  }

  // Hands the consumers the next stage of K and of V with nothing loaded, for their own use.
  __device__ void lend_stage() {
    Barrier &k_full = acquire_k(), &v_full = acquire_v();
    by_one_lane([&] {
      k_full.arrive();
      v_full.arrive();
    });
  }

  // For pipelines whose `empty` barriers may still get arrivals when every thread has finished.
  __device__ void tail() {
    if (!loads_q_) return;
    operands_.q_pipeline.producer_tail(q_state_);
    operands_.k_pipeline.producer_tail(k_state_);
    operands_.v_pipeline.producer_tail(v_state_);
  }

 private:
  __device__ Barrier& acquire_k() {
    Barrier& full = operands_.k_pipeline.producer_acquire(k_state_);
    k_state_.advance();
    return full;
  }

  __device__ Barrier& acquire_v() {
    Barrier& full = operands_.v_pipeline.producer_acquire(v_state_);
    v_state_.advance();
    return full;
  }

  __device__ void load_queries(const Task& task) {
#pragma unroll 1
    for (int tile = 0; tile < kQueryTiles; ++tile, q_state_.advance()) {
      Barrier& full = operands_.q_pipeline.producer_acquire(q_state_);
      load_q(operands_.q[tile], args_, task.query_tile(tile, args_.scheduler.tile_rows), full);
    }
  }

  const Args& args_;
  Operands& operands_;
  Loader loader_;
  const bool loads_q_;
  PipelineState<kQueryTiles> q_state_;
  PipelineState<kStages> k_state_, v_state_;
};

}  // namespace tw::attention
