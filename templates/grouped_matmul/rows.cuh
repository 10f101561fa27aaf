// Where the rows of a grouped matmul are.
//
// A *slot* is a row as the caller numbers it: token * top_k + choice. A *position* is its place once the rows
// are sorted by expert. Tiles are cut from positions, and `order` gives the slot at each.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/prelude.cuh"

namespace tw {

// A tile's batch coordinates are its expert, and the position at which that expert's rows end.
__device__ inline int expert_of(const Work& work) { return work.inner_batch; }
__device__ inline int rows_of(const Work& work) { return work.outer_batch - work.row; }

__device__ inline int load_int(const uint8_t* array, int64_t index) {
  return reinterpret_cast<const int*>(array)[index];
}

// The rows of x or of the result. Without an order they are stored by position, and top_k is 1.
struct Rows {
  const uint8_t* order;
  FastDivmod top_k;
  int64_t token_bytes, choice_bytes;

  __device__ int slot_at(int position) const { return order ? load_int(order, position) : position; }

  __device__ int64_t offset(int slot) const {
    const auto [token, choice] = top_k.divide(slot);
    return token * token_bytes + choice * choice_bytes;
  }
};

template <class Args>
__device__ Rows x_rows(const Args& args) {
  const auto& x = args.loader.x;
  return {x.order, x.top_k, x.token_bytes, x.choice_bytes};
}

// Of a tile's row. Those past the expert's get its last.
template <class Args>
__device__ int64_t offset_in_x(const Args& args, const Work& work, int row) {
  const Rows rows = x_rows(args);
  return rows.offset(rows.slot_at(work.row + min(row, rows_of(work) - 1)));
}

template <class Args>
__device__ Rows out_rows(const Args& args) {
  const auto& out = args.epilogue.out;
  return {out.order, out.top_k, out.token_bytes, out.choice_bytes};
}

}  // namespace tw
