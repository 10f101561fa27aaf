// Feeds attention on the warp-level MMA by cp.async, from every thread. Tiles of K and of V alternate in one
// ring. What lies past a task's keys or a head's size arrives as zeros, and is never read.
#pragma once

#include "attention/scheduler.cuh"
#include "include/cp_async.cuh"

namespace tw {

template <class Args, class Q, class KV, int kStages, int kThreads>
class KeyValueLoader {
  static constexpr int kSlots = 2 * kStages;
  // Neighbouring threads take a swizzle atom's row, so each cache line is asked for once.
  static constexpr int kRowThreads = OperandLayout<KV>::kAtomChunks, kPassRows = kThreads / kRowThreads;
  static_assert(Q::kRows % kPassRows == 0 && KV::kRows % kPassRows == 0);

 public:
  struct Shared {
    Q q;
    KV slots[kSlots];
  };

  // Q joins the group of the first tile of K.
  __device__ KeyValueLoader(const Args& args, const Task& task, Shared& shared)
      : args_(args), task_(task), shared_(shared) {
    fetch_q();
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; ++slot) slot % 2 ? fetch_v(slot / 2) : fetch_k(slot / 2);
  }

  __device__ int first_key(int step) const { return task_.keys.begin + step * KV::kRows; }

  // Each gives the next tile's address, and refills the slot of the tile before, which every warp has left.
  __device__ uint32_t next_k(int step) const {
    await_oldest();
    fetch_v(step + kStages - 1);
    return k_tile(step);
  }

  __device__ uint32_t next_v(int step) const {
    await_oldest();
    fetch_k(step + kStages);
    return v_tile(step);
  }

  // A block's shared memory goes to another as soon as it exits.
  __device__ void drain() const { cp_async_wait<0>(); }

 private:
  static __device__ int row() { return threadIdx.x / kRowThreads; }
  static __device__ int col() { return threadIdx.x % kRowThreads * OperandLayout<KV>::kChunkElements; }
  static __device__ int col_bytes() { return threadIdx.x % kRowThreads * kChunkBytes; }

  __device__ uint32_t k_tile(uint32_t step) const {
    return shared_address(&shared_.slots[step % kStages * 2]);
  }
  __device__ uint32_t v_tile(uint32_t step) const { return k_tile(step) + sizeof(KV); }

  static __device__ void await_oldest() {
    cp_async_wait<kSlots - 2>();
    __syncthreads();
  }

  __device__ void fetch_q() const {
    const uint8_t* corner = args_.q + task_.batch * args_.q_batch_bytes + col_bytes();
#pragma unroll
    for (int pass_row = 0; pass_row < Q::kRows; pass_row += kPassRows) {
      const auto [query, head] = query_row(args_, task_, pass_row + row());
      const uint8_t* source = corner + head * args_.q_head_bytes + query * args_.q_row_bytes;
      copy_row<Q>(shared_address(&shared_.q), pass_row, source, query < args_.seq_q, args_.qk_dim);
    }
  }

  __device__ void fetch_k(int step) const {
    const uint8_t* head = args_.k + task_.batch * args_.k_batch_bytes + task_.kv_head * args_.k_head_bytes;
    fetch(k_tile(step), head, args_.k_row_bytes, first_key(step) + row(), args_.qk_dim);
  }

  __device__ void fetch_v(int step) const {
    const uint8_t* head = args_.v + task_.batch * args_.v_batch_bytes + task_.kv_head * args_.v_head_bytes;
    fetch(v_tile(step), head, args_.v_row_bytes, first_key(step) + row(), args_.v_dim);
  }

  __device__ void fetch(uint32_t tile, const uint8_t* head, int64_t row_bytes, int key, int cols) const {
    const uint8_t* source = head + key * row_bytes + col_bytes();
    const int rows_left = task_.keys.end - key;
#pragma unroll
    for (int pass_row = 0; pass_row < KV::kRows; pass_row += kPassRows, source += kPassRows * row_bytes) {
      copy_row<KV>(tile, pass_row, source, pass_row < rows_left, cols);
    }
    cp_async_commit();
  }

  template <class Tile>
  static __device__ void copy_row(uint32_t tile, int pass_row, const uint8_t* source, bool exists, int cols) {
    using Layout = OperandLayout<Tile>;
    const uint32_t own = Layout::stored(row(), col());
#pragma unroll
    for (int atom_col = 0; atom_col < Tile::kCols; atom_col += Tile::kAtomCols) {
      cp_async(tile + Layout::moved(own, Layout::stored(pass_row, atom_col)),
               source + atom_col * Layout::kElementBytes, exists && atom_col + col() < cols, /*bit*/ 0);
    }
  }

  const Args& args_;
  const Task& task_;
  Shared& shared_;
};

}  // namespace tw
