// Attention's work: which keys a query sees, how the whole is cut into tasks, and the order in which blocks
// take them. The host's half is TaskOrder in ops/attention/scheduler.py.
#pragma once

#include "include/tma.cuh"

namespace tw::attention {

struct KeyRange {
  int begin, end;
};

// Which keys a query sees. Causal masks, sliding windows and padding all leave each query one range of keys,
// and neither end of that range moves back from one query to the next.
class Mask {
 public:
  Mask() = default;

  template <class Args>
  __device__ Mask(const Args& args, int batch) {
    using Bounds = decltype(args.mask.kv_start);  // NVRTC takes a generic lambda for host code
    const auto bound = [&](const Bounds& bounds, int otherwise) {
      if (!bounds.address) return otherwise;
      const int key = *reinterpret_cast<const int*>(bounds.address + batch * bounds.stride_bytes);
      // The shuffle tells ptxas that all lanes agree, so loops over the keys stay in uniform registers.
      return min(max(__shfl_sync(~0u, key, 0), 0), args.seq_k);
    };
    valid_ = {bound(args.mask.kv_start, 0), bound(args.mask.kv_end, args.seq_k)};
    first_end_ = args.mask.first_end + (args.mask.follows_kv_end ? valid_.end : 0);
    window_ = args.mask.window;
  }

  // The keys that this sequence really has. K and V may hold anything outside them, even NaN.
  __device__ KeyRange valid() const { return valid_; }

  // If the query sees no key, the range's end may lie before its beginning.
  __device__ KeyRange seen_by(int query) const {
    const int end = first_end_ + query;
    return {max(valid_.begin, end - window_), min(valid_.end, end)};
  }

 private:
  KeyRange valid_;
  int first_end_;  // where query 0's keys end, before they are cut to the valid ones
  int window_;
};

// One tile of rows of Q against a run of keys. A kernel goes through those keys in steps, a tile at a time.
struct Task {
  int batch, first_head, kv_head, first_row;
  int split;  // split-KV cuts a tile's keys into several runs, and this is the number of ours
  Mask mask;
  KeyRange keys;      // the run
  KeyRange interior;  // every row sees these, so a tile of keys that lies within them needs no mask

  __device__ bool is_empty() const { return keys.begin >= keys.end; }

  __device__ bool is_interior(int key, int tile_keys) const {
    return interior.begin <= key && key + tile_keys <= interior.end;
  }
};

struct QueryRow {
  int query, head;
};

// PackGQA: query heads that share a KV head also share a tile, so that K and V are read once for all of them.
// The rows go through those heads for one query, and then on to the next query. We call all the rows of those
// heads a pack.
template <class Args>
__device__ QueryRow query_row(const Args& args, const Task& task, int row) {
  const auto [query, head] = args.scheduler.pack_gqa_heads.divide(task.first_row + row);
  return {query, task.first_head + head};
}

// Where one head of one sequence starts in Q, K, V or a result, or in one split's partial result.
template <class Strided>
__device__ uint8_t* head_address(const Strided& array, int batch, int head, int64_t split_offset = 0) {
  return array.address + split_offset + batch * array.outer_bytes + head * array.inner_bytes;
}

// Where TMA finds the tile of Q that starts at that row. Q's tensor map has heads as the axis before queries,
// so a box arrives in PackGQA's order.
template <class Args>
__device__ TmaCoord q_coord(const Args& args, const Task& task, int row) {
  return {0, task.first_head, query_row(args, task, row).query, task.batch};
}

// The same for K or V. A tensor map cannot have a stride of 0, so a broadcast axis has a size of 1 in the
// map. `distinct` holds the map's numbers of heads and of sequences.
__device__ inline TmaCoord kv_coord(const Task& task, int key, int2 distinct) {
  return {0, key, min(task.kv_head, distinct.x - 1), min(task.batch, distinct.y - 1)};
}

template <class Args>
__device__ L2Policy kv_policy(const Args& args) {
  return L2Policy::evict_first_if(args.scheduler.kv_read_once);
}

// A masked key has a P of 0, but 0 x NaN is NaN, so a tile of V must hold zeros past the valid keys. TMA
// fills in zeros only past the end of the tensor. This says whether the tile has rows between those two ends.
template <class Args>
__device__ bool is_ragged(const Args& args, const Task& task, int key, int tile_keys) {
  return task.mask.valid().end < min(key + tile_keys, args.seq_k);
}

template <class Args, int kTileM, int kTileN>
class TaskScheduler {
 public:
  __device__ explicit TaskScheduler(const Args& args) : args_(args) {}

  // A persistent block's next task. Every other wave is dealt backwards, so that the block that had the
  // longest task of one wave gets the shortest of the next.
  __device__ bool next(Task& task) {
    const uint32_t index = wave_ * gridDim.x + (wave_ % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    ++wave_;
    if (index >= args_.scheduler.tasks) return false;
    task = at(index);
    return true;
  }

  // Packs are taken in sections, a few at a time, so that their K and V stay in L2. Within a section, tasks
  // are sorted by their row, and so by their length: under a causal mask, late queries see the most keys.
  // The last section runs longest first, which lets the SMs end together. The sections before it alternate in
  // direction, because a wave that held both very long and very short tasks would leave the SMs uneven.
  __device__ Task at(uint32_t index) const {
    const auto& order = args_.scheduler;
    const auto [tile, split] = order.splits.divide(index);
    const auto [line, in_section] = order.section_packs.divide(tile);
    const auto [section, rank] = order.row_tiles.divide(line);
    const auto [batch, pack] = order.packs.divide(section * order.section_packs.value + in_section);
    const bool longest_first = (order.sections - section) % 2;

    Task task;
    task.batch = batch;
    task.first_head = pack * order.pack_gqa_heads.value;
    task.kv_head = order.gqa_group.divide(task.first_head).quotient;
    task.first_row = (longest_first ? order.row_tiles.value - 1 - rank : rank) * kTileM;
    task.split = split;
    task.mask = Mask(args_, batch);

    const KeyRange first = task.mask.seen_by(query_row(args_, task, 0).query);
    const KeyRange last = task.mask.seen_by(min(query_row(args_, task, kTileM - 1).query, args_.seq_q - 1));
    task.keys = split_kv({first.begin, last.end}, split);
    // apply_mask also applies the scale's sign, so unless that is positive, every tile needs it.
    task.interior = {last.begin, args_.softmax.scale_sign > 0.0f ? first.end : 0};
    return task;
  }

 private:
  // One split's share of the keys, in whole tiles. Only the device knows how much of a KV cache is filled, so
  // the host chooses the number of splits, and their bounds are found here.
  __device__ KeyRange split_kv(KeyRange keys, int split) const {
    const uint32_t length = max(keys.end - keys.begin, 0);
    const FastDivmod::Result steps = args_.scheduler.splits.divide((length + kTileN - 1) / kTileN);
    const auto start = [&](int of_split) {
      return keys.begin + (of_split * steps.quotient + min(of_split, steps.remainder)) * kTileN;
    };
    return {start(split), min(start(split + 1), keys.end)};
  }

  const Args& args_;
  uint32_t wave_ = 0;
};

}  // namespace tw::attention
