// The float32 sums of one piece of stream-K, as they lie in the workspace.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// They keep the layout of the registers, so that every store is a whole warp's 512 adjacent bytes. A chunk is
// 16 weights by 8 tokens. In it, lane 4r + q has weights r and r + 8 for tokens 2q and 2q + 1. Chunks go down
// the weights, then across the tokens, then from piece to piece.
struct PartialChunk {
  static constexpr int kTokens = 8;

  float4 lanes[kWarpThreads];
};

// The chunk that starts at that weight and token of a tile of `weights` x args.width.
template <class SchedulerArgs>
__device__ PartialChunk* partial_chunk(const SchedulerArgs& args, uint32_t weights, uint32_t piece,
                                       uint32_t weight, uint32_t token) {
  const uint32_t column = (piece * args.width.value + token) / PartialChunk::kTokens;
  return reinterpret_cast<PartialChunk*>(args.partial_sums) + (column * weights + weight) / kFragmentRows;
}

}  // namespace tw
