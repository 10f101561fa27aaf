// Where a key lies: in its sequence's own rows, or in a page of a pool that all sequences share.
#pragma once

#include "attention/task.cuh"

namespace tw::attention {

// As a coordinate it lies outside a tensor map, so TMA gives zeros for it.
constexpr int kNoPage = -1;

template <class Pages>
__device__ int page_at(const Pages& pages, int batch, int entry) {
  const int page =
      *reinterpret_cast<const int*>(pages.table + batch * pages.row_bytes + entry * pages.entry_bytes);
  return static_cast<uint32_t>(page) < pages.count ? page : kNoPage;
}

struct Slot {
  int page, row;
};

// Without a page table, a sequence is one page. The task must not be empty. A key past its run has no page,
// and the table is not followed there. No lane branches, which would cost a main loop its uniform registers.
template <class Args>
__device__ Slot locate(const Args& args, const Task& task, int key) {
  Slot slot{task.batch, key};
  if (args.pages.table) {
    const auto [entry, row] = args.pages.size.divide(min(key, task.keys.end - 1));
    slot = {page_at(args.pages, task.batch, entry), row};
  }
  return key < task.keys.end ? slot : Slot{kNoPage, 0};
}

}  // namespace tw::attention
