// How the producer of a warp-specialised kernel fills one buffer of Q, K or V, and completes its `full`
// barrier. When a buffer may be filled is up to the kernel.
#pragma once

#include "attention/gather.cuh"
#include "include/pipeline.cuh"
#include "include/tma.cuh"

namespace tw::attention {

// The election waits for every lane. So no lane can fall two phases behind on a barrier that the warp waits
// on, where the phase's parity would mislead it. Unless the lanes then meet again, ptxas takes the loops
// around this for divergent, and keeps nothing of the role in uniform registers.
template <class Action>
__device__ void by_one_lane(Action action) {
  if (elect_one()) action();
  __syncwarp();
}

// Q's tensor map has heads as the axis before queries, so a box arrives in PackGQA's order. It holds whole
// queries, and so may leave the tile's last few rows as they were. Their results are never stored.
//
// A tensor map cannot have a stride of 0, so a broadcast axis has a size of 1 in the map.
template <class Tile, class Args>
__device__ void load_q(Tile& tile, const Args& args, const Task& task, Barrier& full) {
  TmaCoord at{0, task.first_head, query_row(args, task, 0).query, min(task.batch, args.qkv.q_batches - 1)};
  by_one_lane([&] {
    full.arrive_and_expect_tx(args.scheduler.tile_rows * (sizeof(Tile) / Tile::kRows));
#pragma unroll
    for (int atom = 0; atom < Tile::kAtoms; ++atom, at.col += Tile::kAtomCols) {
      tma_load(tile.atoms[atom], args.qkv.q, at, full);
    }
  });
}

// Loads K and V in one of two ways, which the host chooses. One warp asks TMA for boxes, each within a page.
// Or, for pages too small for a box and for fp8, kWarps warps gather the rows.
//
// `Tile` is the wider of K and V. Every warp for which `takes_part` holds makes the same calls.
template <class Args, class Tile, int kWarps>
class KvLoader {
 public:
  // Also the number of arrivals that a `full` barrier of K or V expects.
  static __device__ int warps(const Args& args) { return args.qkv.gathers ? kWarps : 1; }

  static __device__ void prefetch_maps(const Args& args) {
    args.qkv.q.prefetch();
    if (args.qkv.gathers) return;
    args.qkv.k_map.prefetch();
    args.qkv.v_map.prefetch();
  }

  // `ragged_v` expects one arrival, and only this uses it.
  __device__ KvLoader(const Args& args, Barrier& ragged_v, int warp)
      : args_(args), ragged_v_(ragged_v), warp_(warp) {}

  // A gathered tile is handed over during the next call, so that two are on their way at a time.
  // `serves_as_v` differs from `is_v` for MLA's K.
  __device__ void load(void* tile, int atoms, const Task& task, int key, bool is_v, bool serves_as_v,
                       Barrier& full) {
    if (!args_.qkv.gathers)
      return load_boxes(static_cast<Tile*>(tile), atoms, task, key, is_v, serves_as_v, full);
    const auto& source = is_v ? args_.qkv.v : args_.qkv.k;
    const uint32_t address = shared_address(tile);
    if (args_.qkv.kv_is_fp8) {
      Gather<Tile, kWarps, true>::copy(address, atoms, args_, task, source.array, source.cols, key, warp_);
    } else {
      Gather<Tile, kWarps, false>::copy(address, atoms, args_, task, source.array, source.cols, key, warp_);
    }
    cp_async_commit();
    cp_async_wait<1>();
    hand_over();
    pending_ = {&full, address, atoms};
  }

  // Hands over the last tile, before a wait that may depend on it.
  __device__ void flush() {
    cp_async_wait<0>();
    hand_over();
    pending_.full = nullptr;
  }

 private:
  __device__ void hand_over() const {
    if (!pending_.full) return;
    if (args_.qkv.kv_is_fp8) Gather<Tile, kWarps, true>::widen(pending_.tile, pending_.atoms, warp_);
    publish(*pending_.full);
  }

  // What the warp has written itself must be fenced before an MMA reads it.
  static __device__ void publish(Barrier& full) {
    fence_proxy_async();
    __syncwarp();
    by_one_lane([&] { full.arrive(); });
  }

  // A masked key has a P of 0, but 0 x NaN is NaN, so a tile of V must hold zeros wherever a row may hold
  // anything. TMA fills in zeros only outside the tensor. For rows inside it, the tile lands on ragged_v,
  // and only arrives at `full` once they are overwritten.
  __device__ void load_boxes(Tile* tile, int atoms, const Task& task, int key, bool is_v, bool serves_as_v,
                             Barrier& full) {
    const bool is_ragged =
        serves_as_v && (key < task.first_seen || task.mask.valid.end < min(key + Tile::kRows, args_.seq_k));
    Barrier& landed = is_ragged ? ragged_v_ : full;
    const TensorMap& map = is_v ? args_.qkv.v_map : args_.qkv.k_map;
    const int2 distinct = is_v ? args_.qkv.v_distinct : args_.qkv.k_distinct;
    const int box_rows = args_.qkv.box_rows, head = min(task.kv_head, distinct.x - 1);
    const Slot own =
        locate(args_, task, key + min(static_cast<int>(lane_index()) * box_rows, Tile::kRows - 1));

    by_one_lane([&] { landed.arrive_and_expect_tx(atoms * Tile::kAtomBytes); });
#pragma unroll 1
    for (int box = 0, row = 0; row < Tile::kRows; ++box, row += box_rows) {
      TmaCoord at{0, __shfl_sync(~0u, own.row, box), head,
                  min(__shfl_sync(~0u, own.page, box), distinct.y - 1)};
      by_one_lane([&] {
#pragma unroll
        for (int atom = 0; atom < Tile::kAtoms; ++atom, at.col += Tile::kAtomCols) {
          if (atom < atoms)
            tma_load(tile->atoms[atom][row], map, at, landed, L2Policy::evict_first_if(task.reads_kv_once));
        }
      });
    }
    if (!is_ragged) return;

    ragged_v_.wait(ragged_state_.phase);
    ragged_state_.advance();
    zero_rows(*tile, atoms, {0, max(task.first_seen - key, 0)});
    zero_rows(*tile, atoms, {min(task.mask.valid.end - key, Tile::kRows), Tile::kRows});
    publish(full);
  }

  // A swizzle moves nothing from one row to another, so it can be ignored.
  static __device__ void zero_rows(Tile& tile, int atoms, Range rows) {
#pragma unroll 1
    for (int first = rows.begin * Tile::kSwizzleBytes; first < rows.end * Tile::kSwizzleBytes;
         first += kWarpThreads * kChunkBytes) {
      const int byte = first + lane_index() * kChunkBytes;
#pragma unroll
      for (int atom = 0; atom < Tile::kAtoms; ++atom) {
        store_zeros_if(byte < rows.end * Tile::kSwizzleBytes && atom < atoms,
                       shared_address(tile.atoms[atom]) + byte);
      }
    }
  }

  // A branch that lanes take apart would cost the whole role its uniform registers.
  static __device__ void store_zeros_if(bool wanted, uint32_t address) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %2, %2, %2}; }" ::"r"(
                     uint32_t{wanted}),
                 "r"(address), "r"(0)
                 : "memory");
  }

  struct Pending {
    Barrier* full;
    uint32_t tile;
    int atoms;
  };

  const Args& args_;
  Barrier& ragged_v_;
  const int warp_;
  PipelineState<1> ragged_state_;
  Pending pending_{};
};

}  // namespace tw::attention
