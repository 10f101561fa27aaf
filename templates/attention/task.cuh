// A task: one tile of queries against a run of keys, and which of those keys each query sees.
#pragma once

#include "include/prelude.cuh"

namespace tw::attention {

// Of queries or of keys. Packed sequences count them from the start of the whole array.
struct Range {
  int begin, end;

  __device__ int length() const { return max(end - begin, 0); }
};

// The shuffle tells ptxas that all lanes agree, so loops over the keys stay in uniform registers.
template <class Value>
__device__ Value uniform(Value value) {
  return __shfl_sync(~0u, value, 0);
}

template <class Value, class Vector>
__device__ Value load_element(const Vector& vector, int index) {
  return *reinterpret_cast<const Value*>(vector.address + index * vector.stride_bytes);
}

// The keys that a sequence really has. K and V may hold anything outside them, even NaN.
template <class Args>
__device__ Range valid_keys(const Args& args, int batch) {
  using Bounds = decltype(args.mask.kv_start);  // NVRTC takes a generic lambda for host code
  const auto bound = [&](const Bounds& bounds, int otherwise) {
    return bounds.address ? min(max(load_element<int>(bounds, batch), 0), args.seq_k) : otherwise;
  };
  return {bound(args.mask.kv_start, 0), bound(args.mask.kv_end, args.seq_k)};
}

// Which keys a query sees. Causal masks, sliding windows and padding all leave each query one range of keys,
// and neither end of that range moves back from one query to the next.
struct Mask {
  Range valid;
  int first_position;  // the key that is query 0's own

  template <class Args>
  static __device__ Mask of(const Args& args, Range queries, Range valid) {
    return {valid, args.mask.bottom_right ? valid.end - queries.end : 0};
  }

  // If the query sees no key, the range's end may lie before its beginning.
  template <class Args>
  __device__ Range seen_by(const Args& args, int query) const {
    const int position = first_position + query;
    return {max(valid.begin, position - args.mask.left), min(valid.end, position + 1 + args.mask.right)};
  }
};

// A score's logit, in base 2, is `log2 * factor * score`, or under a softcap `log2 * tanh(factor * score)`.
// The softmax applies `log2`, which must be positive: it takes the maximum before it scales, and needs -inf
// to stay -inf. The rest is applied with the mask. Without a softcap, `factor` is just the scale's sign.
struct Scale {
  float log2, factor;

  template <class Args>
  static __device__ Scale of(const Args& args, int kv_head) {
    constexpr float kSmallestNormal = 0x1p-126f;
    const auto& softmax = args.softmax;
    const float k_scale = softmax.k_scale.address ? load_element<float>(softmax.k_scale, kv_head) : 1.0f;
    const float scale = softmax.scale * k_scale;
    if (softmax.softcap_log2 != 0.0f) return {softmax.softcap_log2, uniform(scale)};
    const bool vanishes = fabsf(scale) < kSmallestNormal;
    return {vanishes ? 1.0f : fabsf(scale), uniform(vanishes ? 0.0f : copysignf(1.0f, scale))};
  }

  // Whether the softmax can take S as the MMA leaves it.
  template <class Args>
  __device__ bool is_plain(const Args& args) const {
    return __float_as_uint(factor) == __float_as_uint(1.0f) && !__float_as_uint(args.softmax.softcap_log2);
  }
};

// A kernel goes through a task's keys in steps, a tile at a time.
struct Task {
  int batch, first_head, kv_head;
  Range rows;  // of its pack: see query_row
  Mask mask;
  Scale scale;
  Range keys;      // the run
  int first_seen;  // the run may start a few keys earlier, where a box of a page does
  Range interior;  // every row sees these, so a tile of keys that lies within them needs no mask
  int has_holes;   // whether the page table may name a page outside the pool
  int reads_kv_once;
  // Split-KV cuts a tile's keys into several runs, each of which leaves a partial result in the workspace.
  int is_partial, is_first_split;
  int first_partial;  // the row there of query 0's head 0

  __device__ bool is_empty() const { return keys.begin >= keys.end; }

  __device__ bool is_interior(int key, int tile_keys) const {
    return interior.begin <= key && key + tile_keys <= interior.end;
  }

  // The task of one of the tiles into which a kernel cuts the rows.
  __device__ Task query_tile(int tile, int tile_rows) const {
    Task part = *this;
    part.rows.begin += tile * tile_rows;
    part.rows.end = min(rows.end, part.rows.begin + tile_rows);
    return part;
  }
};

// A main loop has no registers for what only the mask and the epilogue need. So a whole warp calls this, and
// then reads those from its own `copy` in shared memory.
__device__ inline void set_aside(Task& copy, const Task& task) {
  __syncwarp();
  if (elect_one()) copy = task;
  __syncwarp();
}

struct QueryRow {
  int query, head;
  bool exists;
};

// PackGQA: query heads that share a KV head also share a tile, so that K and V are read once for all of them.
// The rows go through those heads for one query, and then on to the next query. We call all the rows of those
// heads a pack. `row` counts from the task's first.
template <class Args>
__device__ QueryRow query_row(const Args& args, const Task& task, int row) {
  const auto [query, head] = args.scheduler.pack_gqa_heads.divide(task.rows.begin + row);
  return {query, task.first_head + head, task.rows.begin + row < task.rows.end};
}

// Where a row starts in Q, K, V or the result. A page of a cache counts as a batch.
template <class Strided>
__device__ uint8_t* row_address(const Strided& array, int batch, int head, int row) {
  return array.address + batch * array.outer_bytes + head * array.inner_bytes + row * array.row_bytes;
}

}  // namespace tw::attention
