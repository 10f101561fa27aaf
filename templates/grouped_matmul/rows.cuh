// Where the rows of a grouped matmul are.
//
// A *slot* is a row as the caller numbers it: token * top_k + choice. A *position* is its place once the rows
// are sorted by expert. Tiles are cut from positions, and the scheduler's `order` gives the slot at each.
// With no more ids than a warp has lanes, there is no such array: each warp reads the ids themselves.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/prelude.cuh"

namespace tw {

constexpr int kNoExpert = -1, kNoPosition = -1;

// A tile's batch coordinates are its expert, and the position at which that expert's rows end.
__device__ inline int expert_of(const Work& work) { return work.inner_batch; }
__device__ inline int rows_of(const Work& work) { return work.outer_batch - work.row; }
// With few ids, a bit for each slot that names the tile's expert.
__device__ inline uint32_t slots_of(const Work& work) { return work.piece; }

__device__ inline int load_int(const uint8_t* array, int64_t index) {
  return reinterpret_cast<const int*>(array)[index];
}

// In bytes. `rows` is a RowTable, whose top_k is 1 if its rows are stored by position.
template <class Table>
__device__ int64_t row_offset(const Table& rows, int index) {
  const auto [token, choice] = rows.top_k.divide(index);
  return token * rows.token_bytes + choice * rows.choice_bytes;
}

template <class Table>
__device__ uint8_t* row_address(const Table& rows, int index) {
  return rows.address + row_offset(rows, index);
}

// Read as unsigned, a negative id is too large like any other.
template <class Ids>
__device__ int expert_in(const Ids& ids, int slot) {
  const uint8_t* address = row_address(ids, slot);
  const uint64_t id =
      ids.wide ? *reinterpret_cast<const uint64_t*>(address) : *reinterpret_cast<const uint32_t*>(address);
  return id < ids.experts ? static_cast<int>(id) : kNoExpert;
}

// Finds a tile's rows in x or in the result, where they are stored by slot or by position.
class TileRows {
 public:
  template <class Args>
  __device__ TileRows(const Args& args, const Work& work, bool by_slot)
      : order_(by_slot ? args.scheduler.order : nullptr),
        first_(work.row),
        last_(work.outer_batch - 1),
        slots_(by_slot && args.scheduler.few_ids ? slots_of(work) : 0) {}

  // Rows past the expert's get the index of its last.
  __device__ int index(int row) const {
    const int position = first_ + min(row, last_ - first_);
    if (slots_ == 0) return order_ ? load_int(order_, position) : position;
    // The expert's last position has its lowest slot.
    uint32_t slots = slots_;
#pragma unroll 1
    for (int later = position; later < last_; ++later) slots &= slots - 1;
    return __ffs(slots) - 1;
  }

 private:
  const uint8_t* order_;
  int first_, last_;
  uint32_t slots_;
};

}  // namespace tw
