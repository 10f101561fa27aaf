// The end of cluster split-K: the blocks add up their partial tiles through distributed shared memory
// (DSMEM), always in the order of their ranks.
//
//   Role           Waits on    Signals
//   -------------  ----------  ------------------------------------------------------------------------
//   consumer warp  `received`  its peers' `received`, with the bytes of each st.async. Then its own, by
//                              one arrival. The first warp's also expects all the bytes that peers send
//
// No MMA runs beside this, so a call lasts longer by every clock of it.
#pragma once

#include "gemm/epilogue/columns.cuh"
#include "gemm/epilogue/piece_store.cuh"
#include "include/barrier.cuh"

namespace tw {

// Writes to a peer's shared memory, and counts the bytes on a barrier of that peer.
__device__ inline void st_async(uint32_t peer_slot, float4 value, uint32_t peer_barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          peer_slot),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(peer_barrier)
      : "memory");
}

// The tile is cut into pieces of 16 rows, which are dealt out to the blocks in turn. Each block pushes its
// partial pieces to their owners straight from registers, and finishes its own: one hop, and no cluster
// barrier. A block that has all of K, and no activation, finishes the tile from its registers.
//
// If kSwapped, the tile holds the transpose of the result. If kGated too, its lower half of rows multiplies
// the activation of its upper half. Those are in different warps, so they meet where the partial sums do.
template <class Args, int kTileM, int kTileN, int kWarps, int kMostSplits, bool kSwapped, bool kGated = false>
class ClusterReduceEpilogue {
  static_assert(kSwapped || !kGated);
  static constexpr int kHalves = kGated ? 2 : 1, kRows = kTileM / kHalves;
  // Narrow pieces spread a small tile over more warps. Wide ones share the branches among more values.
  static constexpr int kPieceCols = kTileN > 64 && kTileN % 32 == 0 ? 32 : 16, kValues = kPieceCols / 2;
  static constexpr int kAcross = kTileN / kPieceCols, kPieces = kRows / kFragmentRows * kAcross;
  using Piece = float4[kValues / 4][kWarpThreads];
  using Store = PieceStore<Args, kPieceCols, kSwapped>;

  // Some blocks own one piece more than others.
  static __device__ constexpr int most_slots() {
    int most = 0;
    for (int splits = 1; splits <= kMostSplits; ++splits) {
      const int slots = (kPieces + splits - 1) / splits * splits;
      most = slots > most ? slots : most;
    }
    return most;
  }

 public:
  static constexpr bool kUsesDsmem = true;
  // By owned piece, then by sender.
  using Buffers = Piece[most_slots()][kHalves];

  __device__ explicit ClusterReduceEpilogue(const Args& args) : args_(args), output_(args) {}

  __device__ void init(Barrier& received) const { received.init(kWarps); }

  __device__ void begin(const Work& work) {
    if constexpr (!kGated) {
      const int2 corner = in_result(work.row, work.col), size = in_result(kTileM, kTileN);
      bias_.fetch([&](int col) { return output_.bias_bits(corner.y + col); });
      const int row = threadIdx.x % kWarpgroupThreads;
      if (output_.has_residual() && row < size.x)
        output_.prefetch_residual(work, corner.x + row, corner.y, size.y);
    }
  }

  __device__ void finish() const {}

  // The warp's fragments start at `row` of the tile, kPitch rows apart.
  template <int kPitch, int kFragments>
  __device__ void store(Buffers& slots, Barrier& received, const float (&fragments)[kFragments][kTileN / 2],
                        const Work& work, int warp, uint32_t row) {
    const Store output(args_, work, in_result(work.row, work.col));
    if (has_bias()) bias_.convert([&](uint32_t bits) { return output_.widen_bias(bits); });
    if (!kGated && splits() == 1 && args_.epilogue.by_vectors &&
        args_.epilogue.activation == Activation::kIdentity)
      return store_whole<kPitch>(slots, output, fragments, row);

    const int rank = cluster_rank();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment, row += kPitch) {
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
        const auto [owned, owner] =
            args_.scheduler.splits.divide(row % kRows / kFragmentRows * kAcross + across);
        send(slots[owned * splits() + rank][kGated ? row / kRows : 0], fragments[fragment] + across * kValues,
             owner, received);
      }
    }
    const int owned_here = args_.scheduler.splits.divide(kPieces - rank + splits() - 1).quotient;
    __syncwarp();
    if (lane_index() == 0)
      received.arrive_and_expect_tx(warp == 0 ? owned_here * (splits() - 1) * sizeof(slots[0]) : 0);

    // Unrolled, the activations would outgrow the instruction cache.
#pragma unroll 1
    for (uint32_t first = warp * splits(); first + rank < kPieces; first += kWarps * splits())
      finish_piece(slots + first, received, output, work, first + rank);
  }

 private:
  // From the tile's rows and columns to the result's.
  static __device__ int2 in_result(int row, int col) { return kSwapped ? int2{col, row} : int2{row, col}; }

  __device__ bool has_bias() const { return !kGated && args_.epilogue.bias.address; }
  __device__ int splits() const { return args_.scheduler.splits.value; }

  template <int kPitch, int kFragments>
  __device__ void store_whole(Buffers& slots, const Store& output,
                              const float (&fragments)[kFragments][kTileN / 2], uint32_t row) const {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment, row += kPitch) {
      const auto box = [&](int across) {
        return shared_address(slots + row / kFragmentRows * kAcross + across);
      };
      const auto at = [&](int across) { return in_result(row, across * kPieceCols); };
      typename Store::Vectors vectors[kAcross];
      if (args_.epilogue.residual_has_vectors) {
#pragma unroll
        for (int across = 0; across < kAcross; ++across) output.fetch_residual(vectors[across], at(across));
      }

      float sums[kAcross][kValues];
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) sums[i / kValues][i % kValues] = fragments[fragment][i];
      if (has_bias()) {
#pragma unroll
        for (int across = 0; across < kAcross; ++across) add_bias(sums[across], at(across).y);
      }
      if (args_.epilogue.residual_has_vectors) {
#pragma unroll
        for (int across = 0; across < kAcross; ++across)
          output.add_residual(sums[across], vectors[across], box(across));
      }

      uint32_t pairs[kTileN / 4];
      output_.pack(pairs, &sums[0][0]);
#pragma unroll
      for (int across = 0; across < kAcross; ++across)
        output.stage(pairs + across * kValues / 2, box(across));
      __syncwarp();
#pragma unroll
      for (int across = 0; across < kAcross; ++across) output.load(vectors[across], box(across));
#pragma unroll
      for (int across = 0; across < kAcross; ++across) output.store(vectors[across], at(across));
    }
  }

  __device__ void finish_piece(const Piece (*partials)[kHalves], Barrier& received, const Store& output,
                               const Work& work, uint32_t piece) const {
    const int2 at = in_result(piece / kAcross * kFragmentRows, piece % kAcross * kPieceCols);
    const bool adds_vectors = !kGated && args_.epilogue.residual_has_vectors;
    // The residual arrives while the peers' sums do. Waiting for every byte of those also keeps the block
    // alive for as long as a peer may write to it.
    typename Store::Vectors vectors;
    if (adds_vectors) output.fetch_residual(vectors, at);
    received.wait_cluster(0);

    float sums[kHalves][kValues];
    add_up(sums, partials, splits());
    if (has_bias()) add_bias(sums[0], at.y);
    activate(sums[0], args_.epilogue.activation);
    if constexpr (kGated) multiply_gate(sums[0], sums[1]);
    if (!args_.epilogue.by_vectors) return store_values(sums[0], work, at);

    // Once every lane has read them, the partial sums give their room to the rounded ones.
    const uint32_t box = shared_address(partials);
    __syncwarp();
    if (adds_vectors) output.add_residual(sums[0], vectors, box);
    uint32_t pairs[kValues / 2];
    output_.pack(pairs, sums[0]);
    output.stage(pairs, box);
    __syncwarp();
    output.load(vectors, box);
    output.store(vectors, at);
  }

  static __device__ void send(Piece& slot, const float* values, int owner, Barrier& received) {
    const auto chunk = [&](int i) {
      return float4{values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
    };
    if (owner == cluster_rank()) {
#pragma unroll
      for (int i = 0; i < kValues / 4; ++i) slot[i][lane_index()] = chunk(i);
    } else {
      const uint32_t first = peer_address(&slot[0][lane_index()], owner),
                     barrier = peer_address(&received, owner);
#pragma unroll
      for (int i = 0; i < kValues / 4; ++i) st_async(first + i * sizeof(slot[0]), chunk(i), barrier);
    }
  }

  static __device__ void add_up(float (&sums)[kHalves][kValues], const Piece (*partials)[kHalves],
                                int splits) {
    const auto take = [&](int sender, bool is_first) {
#pragma unroll
      for (int i = 0; i < kHalves * kValues; i += 4) {
        const float4 chunk = partials[sender][i / kValues][i % kValues / 4][lane_index()];
        const float terms[] = {chunk.x, chunk.y, chunk.z, chunk.w};
        float* const sum = sums[i / kValues] + i % kValues;
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[j] = is_first ? terms[j] : sum[j] + terms[j];
      }
    };
    take(0, true);
#pragma unroll 1
    for (int sender = 1; sender < splits; ++sender) take(sender, false);
  }

  __device__ void add_bias(float (&sums)[kValues], int col) const {
#pragma unroll
    for (int i = 0; i < kValues; i += kSwapped ? kValues : 4) {
      const float2 bias = bias_.pair_from(col + 2 * i);
#pragma unroll
      for (int j = 0; j < (kSwapped ? kValues : 4); ++j)
        sums[i + j] = __fadd_rn(sums[i + j], (kSwapped ? j / 2 : j) % 2 ? bias.y : bias.x);
    }
  }

  // Any type, strides and alignment.
  __device__ void store_values(float (&values)[kValues], const Work& work, int2 at) const {
    const int2 own = in_result(work.row + lane_index() / 4, work.col + lane_index() % 4 * 2);
    using Pattern = InFragment<kSwapped>;
    if constexpr (!kGated) output_.template apply_residual<Pattern>(values, work, at.x + own.x, at.y + own.y);
    output_.template store<Pattern>(values, work, at.x + own.x, at.y + own.y);
  }

  const Args& args_;
  Output<Args> output_;
  Columns<kSwapped ? kTileM : kTileN, kSwapped> bias_;
};

}  // namespace tw
