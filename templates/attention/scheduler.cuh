// How attention is cut into tasks, and the order in which blocks take them. The host's half is TaskOrder in
// ops/attention/scheduler.py. Where sequences differ in length, prepare.cu.j2 has sorted and split them.
#pragma once

#include "attention/sequences.cuh"
#include "attention/task.cuh"

namespace tw::attention {

// A whole warp calls its methods.
template <class Args, int kTileN>
class TaskScheduler {
 public:
  __device__ explicit TaskScheduler(const Args& args) : args_(args) {}

  // A persistent block's next task. Every other wave is dealt backwards, so that the block that had the
  // longest task of one wave gets the shortest of the next.
  __device__ bool next(Task& task) {
    const uint32_t index = wave_ * gridDim.x + (wave_ % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    ++wave_;
    return index < args_.scheduler.tasks && find(index, task);
  }

  // False past the last task: if it does not know the lengths, the host can only bound their number.
  //
  // Packs are taken in sections, a few at a time, so that their K and V stay in L2. Within a section, tasks
  // are sorted by their row, and so by their length: under a causal mask, late queries see the most keys.
  // The last section runs longest first, which lets the SMs end together. The sections before it alternate in
  // direction, because a wave that held both very long and very short tasks would leave the SMs uneven.
  __device__ bool find(int index, Task& task) const {
    const auto& order = args_.scheduler;
    Sequence sequence;
    sequence.row_tiles = order.row_tiles;
    sequence.splits = order.splits;
    int sections = order.sections;
    if (order.sequences) {
      const Sequence* sequences = reinterpret_cast<const Sequence*>(order.sequences);
      const int place = find_sequence<&Sequence::first_task>(sequences, order.sequence_count + 1, index);
      if (place == order.sequence_count) return false;
      sequence = load_sequence(sequences + place);
      index -= sequence.first_task;
      sections *= 1 + place % 2;
    }

    const auto [tile, split] = sequence.splits.divide(index);
    const auto [line, in_section] = order.section_packs.divide(tile);
    const auto [section, rank] = sequence.row_tiles.divide(line);
    const auto [batch, pack] = order.packs.divide(section * order.section_packs.value + in_section);
    if (!order.sequences) {
      const Range keys = valid_keys(args_, batch);
      sequence.batch = batch;
      sequence.queries = {0, args_.seq_q};
      sequence.keys = {uniform(keys.begin), uniform(keys.end)};
      sequence.first_partial = batch * order.splits.value * args_.seq_q * order.heads;
    }
    const bool longest_first = (sections - section) % 2;
    task = task_of(sequence, pack, longest_first ? sequence.row_tiles.value - 1 - rank : rank, split);
    return true;
  }

 private:
  __device__ Task task_of(const Sequence& sequence, int pack, int row_tile, int split) const {
    const auto& order = args_.scheduler;
    const Range queries = sequence.queries;
    const int pack_heads = order.pack_gqa_heads.value;

    Task task;
    task.batch = sequence.batch;
    task.first_head = pack * pack_heads;
    task.kv_head = order.gqa_group.divide(task.first_head).quotient;
    task.rows.begin = queries.begin * pack_heads + row_tile * order.task_rows;
    task.rows.end = min(task.rows.begin + order.task_rows, queries.end * pack_heads);
    task.mask = Mask::of(args_, queries, sequence.keys);
    task.scale = Scale::of(args_, task.kv_head);
    task.has_holes = order.holes && uniform(reinterpret_cast<const int*>(order.holes)[task.batch]);
    task.reads_kv_once = order.kv_read_once && sequence.row_tiles.value == 1;
    task.is_partial = sequence.splits.value > 1;
    task.is_first_split = split == 0;
    // Modulo 2^32: the sequence's own first query brings it back into range.
    const uint32_t partial_query = split * queries.length() - queries.begin;
    task.first_partial = sequence.first_partial + partial_query * order.heads;

    const Range first = task.mask.seen_by(args_, order.pack_gqa_heads.divide(task.rows.begin).quotient);
    const Range last = task.mask.seen_by(args_, order.pack_gqa_heads.divide(task.rows.end - 1).quotient);
    const int start = first.begin < last.end ? first.begin & -order.key_alignment : first.begin;
    task.first_seen = first.begin;
    task.keys = split_kv({start, last.end}, sequence.splits, split);
    task.interior = {last.begin, task.scale.is_plain(args_) && !task.has_holes ? first.end : 0};
    return task;
  }

  // One split's share of the keys, in whole tiles.
  static __device__ Range split_kv(Range keys, FastDivmod splits, int split) {
    const FastDivmod::Result steps = splits.divide((keys.length() + kTileN - 1u) / kTileN);
    const auto start = [&](int of_split) {
      return keys.begin + (of_split * steps.quotient + min(of_split, steps.remainder)) * kTileN;
    };
    return {start(split), min(start(split + 1), keys.end)};
  }

  const Args& args_;
  uint32_t wave_ = 0;
};

}  // namespace tw::attention
