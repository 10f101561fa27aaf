// Cuts attention into tasks, and puts them in order: TaskOrder in kernels/attention_order.py.
#pragma once

#include "attention/mask.cuh"

namespace tw {

// A tile of queries against a run of tiles of keys. Query heads that share their keys are packed into the
// tile: its rows go through those heads for one query, and then on to the next query.
struct Task {
  int batch, first_head, kv_head, first_row;
  int part;
  Mask mask;
  KeyRange keys;      // it steps through these, a tile at a time
  KeyRange interior;  // a tile within these needs no mask

  __device__ bool is_empty() const { return keys.begin >= keys.end; }

  __device__ bool is_interior(int key, int tile_keys) const {
    return interior.begin <= key && key + tile_keys <= interior.end;
  }
};

struct QueryRow {
  int query, head;
};

template <class Args>
__device__ QueryRow query_row(const Args& args, const Task& task, int row) {
  const auto [query, head] = args.pack_gqa_heads.divide(task.first_row + row);
  return {query, task.first_head + head};
}

template <class Args, int kTileM, int kTileN>
class TaskScheduler {
 public:
  __device__ explicit TaskScheduler(const Args& args) : args_(args) {}

  // For a persistent block. Every other wave is dealt backwards, so that whoever had the longest task of one
  // gets the shortest of the next.
  __device__ bool next(Task& task) {
    const uint32_t index = wave_ * gridDim.x + (wave_ % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    ++wave_;
    if (index >= args_.tasks) return false;
    task = at(index);
    return true;
  }

  // Heads go in sections, which share L2. Late queries see the most keys, so the last section starts with
  // those. The ones before it alternate, since a wave that met a jump in length would leave the SMs uneven.
  __device__ Task at(uint32_t index) const {
    const auto [tile, part] = args_.splits.divide(index);
    const auto [line, in_section] = args_.section_packs.divide(tile);
    const auto [section, rank] = args_.row_tiles.divide(line);
    const auto [batch, pack] = args_.packs.divide(section * args_.section_packs.value + in_section);
    const bool longest_first = (args_.sections - section) % 2;

    Task task;
    task.batch = batch;
    task.first_head = pack * args_.pack_gqa_heads.value;
    task.kv_head = args_.gqa_group.divide(task.first_head).quotient;
    task.first_row = (longest_first ? args_.row_tiles.value - 1 - rank : rank) * kTileM;
    task.part = part;
    task.mask = Mask(args_, batch);

    const KeyRange first = task.mask.seen_by(query_row(args_, task, 0).query);
    const KeyRange last = task.mask.seen_by(min(query_row(args_, task, kTileM - 1).query, args_.seq_q - 1));
    task.keys = share({first.begin, last.end}, part);
    // Only the mask applies the scale's sign.
    task.interior = {last.begin, args_.scale_sign > 0.0f ? first.end : 0};
    return task;
  }

 private:
  // Only the device knows how much of a cache is filled, so the parts are measured out here.
  __device__ KeyRange share(KeyRange keys, int part) const {
    const uint32_t length = max(keys.end - keys.begin, 0);
    const FastDivmod::Result steps = args_.splits.divide((length + kTileN - 1) / kTileN);
    const auto start = [&](int of_part) {
      return keys.begin + (of_part * steps.quotient + min(of_part, steps.remainder)) * kTileN;
    };
    return {start(part), min(start(part + 1), keys.end)};
  }

  const Args& args_;
  uint32_t wave_ = 0;
};

}  // namespace tw
