// What prepare.cu.j2 leaves in the workspace where only the device knows the lengths: a record of each
// sequence, in the order in which they are dealt, and a last one that holds the totals.
#pragma once

#include "attention/task.cuh"

namespace tw::attention {

struct alignas(64) Sequence {
  int batch;
  Range queries, keys;
  FastDivmod row_tiles, splits;  // of each pack, and of each tile's keys
  // Running totals over the sequences before it: of tasks, rows of partial results, and segments to combine.
  int first_task, first_partial, first_segment;

  // A warp of combine.cu.j2 takes a segment of a row. With many splits, as when one long sequence decodes, a
  // narrow one lets it spread its lanes over those as well.
  __device__ int segment_cols() const { return splits.value > 8 ? 16 : 128; }

  __device__ int row_segments(int cols) const { return (cols + segment_cols() - 1) / segment_cols(); }
};

// The last of `count` records whose field is at most `index`. The lanes of a warp look at 32 places at once,
// so up to 1024 records take two dependent loads.
template <int Sequence::* kField>
__device__ int find_sequence(const Sequence* sequences, int count, int index) {
  constexpr int kLaneBits = 5;
  int found = 0;
#pragma unroll 1
  for (int shift = (31 - __clz(count - 1 | 1)) / kLaneBits * kLaneBits; shift >= 0; shift -= kLaneBits) {
    const int place = min(found + static_cast<int>(lane_index() << shift), count - 1);
    found += __popc(__ballot_sync(~0u, sequences[place].*kField <= index)) - 1 << shift;
  }
  return min(found, count - 1);
}

// Each lane loads one word, and the shuffles that spread them leave the record in uniform registers.
__device__ inline Sequence load_sequence(const Sequence* record) {
  constexpr int kWords = sizeof(Sequence) / sizeof(int);
  const int own = reinterpret_cast<const int*>(record)[lane_index() % kWords];
  Sequence sequence;
#pragma unroll
  for (int i = 0; i < kWords; ++i) reinterpret_cast<int*>(&sequence)[i] = __shfl_sync(~0u, own, i);
  return sequence;
}

}  // namespace tw::attention
