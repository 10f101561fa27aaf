// Writes out accumulators that hold the transpose of a tile: a row for each weight, and a column for each of
// the expert's rows, here called tokens.
//
// A warp has 16 weights, which are only 32 bytes of a token's row. So the consumer warps regroup a step of
// tokens together through shared memory, and each then stores four of them in whole cache lines. A step goes
// through in 16 bits, unless values of different warps must yet be combined: a gate's with its partner's, or
// the partial sums of cluster split-K. Those are added in the order of their blocks' ranks.
//
//   A consumer warp at  Waits on           Signals
//   ------------------  -----------------  ------------------------------------------------------------------
//   a tile's start      the named barrier  the same, once its routing weights are in the table
//   each step           the named barrier  the same, once it has written its part. By then it has read the
//                                          step before, whose buffer the next one takes
//   the one step of a   `received`         that of each token's block, with the bytes of its st.async. The
//   split                                  first warp arrives at its own, and expects all the bytes
#pragma once

#include "grouped_matmul/result.cuh"
#include "include/barrier.cuh"
#include "include/shared_access.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// A block's tile has kWeights rows and at most kTokens columns. The result's rows must start and end on 16
// bytes. A tile that may be split has one step, and is its cluster's only one.
template <class Args, class Element, class Roles, int kWeights, int kTokens, int kStepTokens, bool kMaySplit,
          bool kMayAlternate>
class SwappedEpilogue {
  static constexpr int kWarps = Roles::kConsumerWarps, kFragments = kWeights / kWarps / kFragmentRows;
  static constexpr int kValues = kStepTokens / 2, kHalfCols = kWeights / 2;
  static constexpr int kWarpTokens = 4, kTokenLanes = kWarpThreads / kWarpTokens;
  static_assert(kStepTokens == kWarps * kWarpTokens ||
                (kStepTokens == kTokens && kTokens < kWarps * kWarpTokens));
  static_assert(kTokens / kStepTokens <= kTokenLanes && kHalfCols <= kTokenLanes * kVector);
  static_assert(!kMaySplit || kTokens == kStepTokens);

  using Values = float[kFragments * kValues];
  using Rounded = SharedTile<Element, kStepTokens, kWeights, 128>;
  using Unrounded = float[kStepTokens][kWeights];

 public:
  static constexpr bool kUsesDsmem = kMaySplit;

  // It must start on a swizzle pattern, as it does after the stages.
  struct Buffers {
    Unrounded steps[2];
    float scales[kWarps]
                [kWarpThreads + kWarpTokens];  // padded, so that neighbouring warps' are in other banks
  };

  __device__ explicit SwappedEpilogue(const Args& args) : args_(args) {}

  __device__ void init(Barrier& received) const {
    if constexpr (kMaySplit) received.init(1);
  }

  // On tcgen05 it comes before every step. A tile's first starts loads, which have the main loop in which to
  // arrive: a lane's for one of the tokens that its warp will store, and for its own weights.
  __device__ void begin(const Work& work) {
    if (kTokens > kStepTokens && step_ * kStepTokens < tokens_) return;
    step_ = 0;
    tokens_ = min(rows_of(work), kTokens - work.spare_cols);
    col_ = work.col;

    const int warp = warp_index() - Roles::kLeadingWarps, lane = lane_index();
    const int token = lane / kWarpTokens * kStepTokens + warp * kWarpTokens + lane % kWarpTokens;
    index_ = TileRows(args_, work, args_.epilogue.out.by_slot).index(token);
    if (args_.epilogue.weights.address) weight_bits_ = weight_bits(args_, index_);
    if (!adds_bias()) return;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int weight = Roles::fragment_row(warp) + i / 2 * kWgmmaM + i % 2 * 8 + lane / 4;
      bias_bits_[i] = tile_bias_bits<kWeights>(args_, work, weight, alternates());
    }
  }

  // One step. The warp's fragments start at `row` of the tile, kPitch rows apart.
  template <int kPitch>
  __device__ void store(Buffers& buffers, Barrier& received, const float (&sums)[kFragments][kValues],
                        const Work&, int warp, int row) {
    Values values;
#pragma unroll
    for (int i = 0; i < kFragments * kValues; ++i) values[i] = sums[i / kValues][i % kValues];
    shift_and_scale(values, buffers, warp);

    Unrounded& buffer = buffers.steps[next_buffer_];
    next_buffer_ ^= 1;
    const int token = warp * kWarpTokens + lane_index() / kTokenLanes;
    bool is_own = token < min(kStepTokens, tokens_ - step_ * kStepTokens) && own_col() < kHalfCols;
    uint4 vectors[2];
    if (splits() > 1) {
      send_partials<kPitch>(buffers.steps[0], received, values, warp, row);
      is_own &= args_.scheduler.splits.divide(token).remainder == cluster_rank();
      if (is_own) combine(vectors, buffers.steps[0], token, token - cluster_rank());
    } else if (args_.epilogue.gated) {
      for_each_value<kPitch>(values, row, [&](int token, int weight, float value) {
        store_shared(shared_address(&buffer) + unrounded_offset(token, token, weight), value);
      });
      sync_consumers();
      if (is_own) combine(vectors, buffer, token, token);
    } else {
      Rounded& tile = reinterpret_cast<Rounded&>(buffer);
      write_rounded<kPitch>(tile, values, row);
      sync_consumers();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (is_own) load_shared(vectors[half], tile.address(token, half * kHalfCols + own_col()));
      }
    }

    const int index = __shfl_sync(~0u, index_, step_++ * kWarpTokens + lane_index() / kTokenLanes);
    const int col = col_ + own_col();
    uint4* const target = reinterpret_cast<uint4*>(row_address(args_.epilogue.out, index)) + col / kVector;
    if (is_own && col < args_.n) target[0] = vectors[0];
    if (is_own && col + kHalfCols < args_.n && !args_.epilogue.gated)
      target[kHalfCols / kVector] = vectors[1];
  }

  __device__ void finish() const { clear_unrouted_rows(args_, warp_index() - Roles::kLeadingWarps, kWarps); }

 private:
  __device__ int splits() const { return kMaySplit ? args_.scheduler.splits.value : 1; }
  __device__ bool alternates() const { return kMayAlternate && args_.epilogue.alternates; }
  __device__ bool adds_bias() const {
    return args_.epilogue.bias.address && (!kMaySplit || cluster_rank() == 0);
  }

  // A lane stores this vector of each half of one token.
  static __device__ int own_col() { return lane_index() % kTokenLanes * kVector; }

  // Barrier 0 is that of __syncthreads.
  static __device__ void sync_consumers() {
    asm volatile("bar.sync 1, %0;" ::"n"(kWarps * kWarpThreads) : "memory");
  }

  // Of every 8 tokens an MMA gives a lane two neighbours, each with two weights that are 8 apart.
  static __device__ uint32_t token_of(int value) { return value / 4 * 8 + lane_index() % 4 * 2 + value % 2; }

  template <int kPitch, class Visit>
  static __device__ void for_each_value(const Values& values, int row, Visit visit) {
#pragma unroll
    for (int i = 0; i < kFragments * kValues; ++i) {
      const int fragment = i / kValues, value = i % kValues;
      visit(token_of(value), row + fragment * kPitch + value / 2 % 2 * 8 + lane_index() / 4, values[i]);
    }
  }

  // The swizzle spreads over all banks both a warp's 8 weights of 4 tokens, and every other chunk of one
  // token; or where columns may alternate, every fourth too.
  static __device__ uint32_t unrounded_offset(uint32_t slot, uint32_t token, uint32_t weight) {
    const uint32_t line = weight / 32 % (kMayAlternate ? 4 : 2);
    return (slot * kWeights + (weight ^ token / 2 % 4 * 8 ^ line * 4)) * sizeof(float);
  }

  // By each weight's bias, and then by each token's routing weight.
  __device__ void shift_and_scale(Values& values, Buffers& buffers, int warp) const {
    if (adds_bias()) {
#pragma unroll
      for (int i = 0; i < kFragments * kValues; ++i) {
        values[i] += widen_float_bits(bias_bits_[i / kValues * 2 + i / 2 % 2], args_.epilogue.bias.type);
      }
    }
    if (args_.epilogue.weights.address) {
      if (step_ == 0) {
        buffers.scales[warp][lane_index()] = row_scale(args_, weight_bits_);
        sync_consumers();
      }
#pragma unroll
      for (int i = 0; i < kFragments * kValues; ++i) {
        const uint32_t token = token_of(i % kValues);
        values[i] *= buffers.scales[token / kWarpTokens][step_ * kWarpTokens + token % kWarpTokens];
      }
    }
  }

  template <int kPitch>
  __device__ void write_rounded(Rounded& tile, const Values& values, int row) const {
    const uint32_t lane = lane_index();
#pragma unroll
    for (int i = 0; i < kFragments * kValues; i += 8) {
      const int fragment = i / kValues, token = i % kValues * 2;
      const auto pair = [&](int first) {
        return pack_result(Element{}, args_, values[i + first], values[i + first + 1]);
      };
      stmatrix_x4_trans(
          tile.address(token + lane / 16 * 8 + lane % 8, row + fragment * kPitch + lane / 8 % 2 * 8), pair(0),
          pair(2), pair(4), pair(6));
    }
  }

  // The tokens are dealt out to the blocks in turn. So a block has room for all the partial sums of its own
  // in the slots of the others', and a few beyond, which lie in the second buffer. Waiting for every byte
  // also keeps the block alive for as long as a peer may write to it.
  template <int kPitch>
  __device__ void send_partials(Unrounded& buffer, Barrier& received, const Values& values, int warp,
                                int row) const {
    const int rank = cluster_rank();
    for_each_value<kPitch>(values, row, [&](int token, int weight, float value) {
      const int owner = args_.scheduler.splits.divide(token).remainder;
      const uint32_t slot =
          peer_address(&buffer, owner) + unrounded_offset(token - owner + rank, token, weight);
      if (token < tokens_) st_async(slot, value, peer_address(&received, owner));
    });
    const int owned = args_.scheduler.splits.divide(tokens_ - rank + splits() - 1).quotient;
    if (warp == 0 && elect_one()) received.arrive_and_expect_tx(owned * splits() * sizeof(buffer[0]));
    received.wait_cluster(0);
  }

  // Adds up a token's splits, which start at `slot`, applies the GLU if asked, and rounds.
  __device__ void combine(uint4 (&vectors)[2], const Unrounded& buffer, int token, int slot) const {
    const auto read = [&](float (&halves)[2][kVector], int split) {
#pragma unroll
      for (int i = 0; i < 2 * kVector; i += 4) {
        float* const chunk = &halves[i / kVector][i % kVector];
        const int weight =
            alternates() ? 2 * own_col() + i : i / kVector * kHalfCols + own_col() + i % kVector;
        load_shared(chunk[0], chunk[1], chunk[2], chunk[3],
                    shared_address(&buffer) + unrounded_offset(slot + split, token, weight));
      }
    };
    float sums[2][kVector];
    read(sums, 0);
#pragma unroll 1
    for (int split = 1; split < splits(); ++split) {
      float partials[2][kVector];
      read(partials, split);
#pragma unroll
      for (int i = 0; i < 2 * kVector; ++i)
        sums[i / kVector][i % kVector] += partials[i / kVector][i % kVector];
    }
    if (args_.epilogue.is_swiglu) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums[0][i] = swiglu(sums[0][i], sums[1][i]);
    } else if (args_.epilogue.gated) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float* const pair = &sums[2 * i / kVector][2 * i % kVector];
        sums[0][i] =
            glu(args_.epilogue.glu, alternates() ? pair[0] : sums[0][i], alternates() ? pair[1] : sums[1][i]);
      }
    }
    vectors[0] = pack_vector<Element>(args_, sums[0]);
    vectors[1] = pack_vector<Element>(args_, sums[1]);
  }

  const Args& args_;
  int step_ = 0, tokens_ = 0, col_;
  // Of token lane % 4 of the warp's four in step lane / 4: its index in the result, and its routing weight.
  int index_;
  uint32_t weight_bits_;
  uint32_t bias_bits_[2 * kFragments];
  uint32_t next_buffer_ = 0;
};

}  // namespace tw
