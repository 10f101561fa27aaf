// The end of cluster split-K: the blocks add up their partial tiles through distributed shared memory
// (DSMEM), always in the order of their ranks.
//
//   Role           Waits on    Signals
//   -------------  ----------  ------------------------------------------------------------------------
//   consumer warp  `received`  its peers' `received`, with the bytes of each st.async. Then its own, by
//                              one arrival. The first warp's also expects all the bytes that peers send
#pragma once

#include "gemm/epilogue/output.cuh"
#include "include/barrier.cuh"

namespace tw {

// Writes to a peer's shared memory, and counts the bytes on a barrier of that peer.
__device__ inline void st_async(int rank, float4& slot, float4 value, Barrier& received) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          peer_address(&slot, rank)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(peer_address(&received, rank))
      : "memory");
}

// The tile is cut into pieces of 16 x 8, which are dealt out to the blocks in turn. Each block pushes its
// partial pieces to their owners straight from registers, and finishes its own: one hop, and no cluster
// barrier. If kSwapped, the tile holds the transpose of the result.
template <class Args, int kTileM, int kTileN, int kWarps, int kMostSplits, bool kSwapped>
class ClusterReduceEpilogue {
  static constexpr int kPiecesPerFragment = kTileN / 8, kPieces = kTileM / 16 * kPiecesPerFragment;
  using Piece = float4[kWarpThreads];

 public:
  static constexpr bool kUsesDsmem = true;
  // By owned piece, then by sender. Some blocks own one piece more than others.
  using Buffers = Piece[kPieces + kMostSplits];

  __device__ explicit ClusterReduceEpilogue(const Args& args) : args_(args), output_(args) {}

  __device__ void init(Barrier& received) const { received.init(kWarps); }
  __device__ void begin(const Work&) const {}
  __device__ void finish() const {}

  // The warp's fragments start at `row` of the tile, kPitch rows apart.
  template <int kPitch, int kFragments>
  __device__ void store(Buffers& pieces, Barrier& received, const float (&fragments)[kFragments][kTileN / 2],
                        const Work& work, int warp, int row) const {
    const int splits = args_.scheduler.splits.value, rank = cluster_rank();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
      for (int i = 0; i < kPiecesPerFragment; ++i) {
        const auto [owned, owner] =
            args_.scheduler.splits.divide((row + fragment * kPitch) / 16 * kPiecesPerFragment + i);
        const float* values = fragments[fragment] + 4 * i;
        const float4 value = {values[0], values[1], values[2], values[3]};
        float4& slot = pieces[owned * splits + rank][lane_index()];
        if (owner == rank) {
          slot = value;
        } else {
          st_async(owner, slot, value, received);
        }
      }
    }

    // Waiting for every byte also keeps the block alive for as long as a peer may write to it.
    const int owned_here = args_.scheduler.splits.divide(kPieces - rank + splits - 1).quotient;
    __syncwarp();
    if (lane_index() == 0)
      received.arrive_and_expect_tx(warp == 0 ? owned_here * (splits - 1) * sizeof(Piece) : 0);
    received.wait_cluster(0);

#pragma unroll 1
    for (int owned = warp; owned < owned_here; owned += kWarps) {
      finish_piece(pieces + owned * splits, splits, work, owned * splits + rank);
    }
  }

 private:
  __device__ void finish_piece(const Piece* partials, int splits, const Work& work, int piece) const {
    const int tile_row = work.row + piece / kPiecesPerFragment * 16 + lane_index() / 4;
    const int tile_col = work.col + piece % kPiecesPerFragment * 8 + lane_index() % 4 * 2;
    const auto row_of = [&](int i) { return kSwapped ? tile_col + i % 2 : tile_row + i / 2 * 8; };
    const auto col_of = [&](int i) { return kSwapped ? tile_row + i / 2 * 8 : tile_col + i % 2; };
    const uint32_t bias[2] = {output_.bias_bits(col_of(0)), output_.bias_bits(col_of(3))};

    float sums[4] = {};
#pragma unroll 1
    for (int sender = 0; sender < splits; ++sender) {
      const float4 partial = partials[sender][lane_index()];
      sums[0] += partial.x;
      sums[1] += partial.y;
      sums[2] += partial.z;
      sums[3] += partial.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += output_.widen_bias(bias[kSwapped ? i / 2 : i % 2]);
    activate(sums, args_.epilogue.activation);

    if constexpr (kSwapped) {
#pragma unroll
      for (int i = 0; i < 4; ++i) output_.store(work, row_of(i), col_of(i), sums[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        if (row_of(i) >= args_.m) break;
        output_.store_pair(output_.address(work, row_of(i), tile_col), tile_col, {sums[i], sums[i + 1]});
      }
    }
  }

  const Args& args_;
  Output<Args> output_;
};

}  // namespace tw
