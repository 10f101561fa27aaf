// Writes out accumulators that hold the transpose of the result: a row for each weight, and a column for each
// token. A piece of stream-K goes to the workspace instead, straight from the registers.
//
// A warp has 16 weights, which are only 32 bytes of a token's row. So the four warps that have 64 adjacent
// weights form a group, and fill a buffer of 32 tokens together. For each such step, every warp of the group:
//   1. writes its weights with a transposing stmatrix, and fences so that TMA will see them;
//   2. waits until TMA has read its own box of the buffer that the next step will fill;
//   3. syncs with the group, at the group's named barrier;
//   4. starts the store of its own box, which is 8 of the tokens.
#pragma once

#include "gemm/epilogue/as_constant.cuh"
#include "gemm/epilogue/partial_tile.cuh"
#include "gemm/epilogue/staged_residual.cuh"
#include "include/shared_access.cuh"
#include "include/tile.cuh"
#include "include/tma.cuh"

namespace tw {

// A tile has kWeights rows in all the blocks that share it.
template <class Args, class Roles, class Buffer, int kBuffers, int kWeights>
class TransposedStoreEpilogue {
  static constexpr int kStepTokens = Buffer::kRows, kStepValues = kStepTokens / 2,
                       kSquares = kStepTokens / 16;
  static constexpr int kGroupWeights = Buffer::kCols, kBoxTokens = kStepTokens / kWarpgroupWarps;

 public:
  static constexpr bool kUsesDsmem = false;
  using Buffers = Buffer[Roles::kConsumers][kBuffers];

  __device__ explicit TransposedStoreEpilogue(const Args& args) : args_(args), output_(args) {}

  __device__ void init(Barrier&) const { args_.epilogue.map.prefetch(); }

  // A lane has two weights, and so two biases for all of the tile. The residual starts on its way to L2.
  __device__ void begin(const Work& work) {
    if (args_.epilogue.path == StorePath::kPlainTma || first_token(work) != 0) return;
    const uint32_t row = Roles::fragment_row(warp_index() - Roles::kLeadingWarps);
    bias_bits_[0] = output_.bias_bits(work.row + row + lane_index() / 4);
    bias_bits_[1] = output_.bias_bits(work.row + row + lane_index() / 4 + 8);
    if (!output_.has_residual()) return;
    // The group's weights are one cache line of each token.
    const int first = row % kGroupWeights / kFragmentRows * kWarpThreads + lane_index();
#pragma unroll 1
    for (int token = first; token < args_.scheduler.width.value; token += kWarpgroupThreads)
      output_.prefetch_residual(work, work.col + token, work.row + row - row % kGroupWeights, 1);
  }

  // The fragment starts at `row` of the block's tile. It may be a pass, which has only some of the tokens.
  template <int, int kValues>
  __device__ void store(Buffers& buffers, Barrier&, const float (&fragments)[1][kValues], const Work& work,
                        int, int row) {
    constexpr int kSteps = (kValues + kStepValues - 1) / kStepValues;
    // The last step may have only one square.
    float sums[kSteps * kStepValues] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = fragments[0][i];
    const int tokens = args_.scheduler.width.value - first_token(work);
    if (work.piece >= 0) return store_piece(fragments[0], work, row, tokens);

    if (args_.epilogue.path == StorePath::kPlainTma) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step * kStepTokens >= tokens) break;
        send(next_buffer(buffers, row), sums + step * kStepValues, work, row, step * kStepTokens, tokens,
             [](float x, float y) { return Buffer::Element::pack(x, y); });
      }
      return;
    }

    // Unrolled, the activations would outgrow the instruction cache.
    const float bias[2] = {output_.widen_bias(bias_bits_[0]), output_.widen_bias(bias_bits_[1])};
#pragma unroll 1
    for (int step = 0; step < kSteps && step * kStepTokens < tokens; ++step) {
      Buffer& buffer = next_buffer(buffers, row);
      if (output_.has_residual()) copy_residual(buffer, work, row, step * kStepTokens, tokens);
      float values[kStepValues];
      as_constant<kSteps>(step, [&](int known) {
#pragma unroll
        for (int i = 0; i < kStepValues; ++i)
          values[i] = __fadd_rn(sums[known * kStepValues + i], bias[i / 2 % 2]);
      });
      activate(values, args_.epilogue.activation);
      if (output_.has_residual())
        add_staged_residual<true>(output_, values, [&](int square) { return chunk_of(buffer, row, square); });
      send(buffer, values, work, row, step * kStepTokens, tokens,
           [&](float x, float y) { return output_.pack(x, y); });
    }
  }

  // TMA must have read the buffers before the block exits, and its shared memory goes to another.
  __device__ void finish() const {
    if (elect_one()) tma_store_wait_read<0>();
  }

 private:
  // Of a pass, within its tile.
  __device__ int first_token(const Work& work) const {
    return args_.scheduler.width.divide(work.col).remainder;
  }

  template <int kValues>
  __device__ void store_piece(const float (&sums)[kValues], const Work& work, int row, int tokens) const {
    const uint32_t weight = static_cast<uint32_t>(work.row) % kWeights + row;
    PartialChunk* const chunks =
        partial_chunk(args_.scheduler, kWeights, work.piece, weight, first_token(work));
#pragma unroll
    for (int i = 0; i < kValues / 4; ++i) {
      if (i * PartialChunk::kTokens >= tokens) break;
      chunks[i * kWeights / kFragmentRows].lanes[lane_index()] = {sums[4 * i], sums[4 * i + 1],
                                                                  sums[4 * i + 2], sums[4 * i + 3]};
    }
  }

  __device__ Buffer& next_buffer(Buffers& buffers, uint32_t row) {
    return buffers[row / kGroupWeights][steps_++ % kBuffers];
  }

  // The 8 weights that the lane points stmatrix to, in one of a step's squares of 16 tokens.
  static __device__ uint32_t chunk_token(int square) {
    return 16 * square + lane_index() / 16 * 8 + lane_index() % 8;
  }
  static __device__ uint32_t chunk_weight(uint32_t row) { return row + lane_index() / 8 % 2 * 8; }
  static __device__ uint32_t chunk_of(const Buffer& buffer, uint32_t row, int square) {
    return buffer.address(chunk_token(square), chunk_weight(row) % kGroupWeights);
  }

  // Another tile's tokens must not be read: if the residual is the result too, they may be on their way.
  __device__ void copy_residual(Buffer& buffer, const Work& work, uint32_t row, int token, int tokens) const {
    uint4 vectors[kSquares];
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const int own = token + chunk_token(square);
      vectors[square] = output_.fetch_residual_vector(work, own < tokens ? work.col + own : args_.m,
                                                      work.row + chunk_weight(row));
    }
#pragma unroll
    for (int square = 0; square < kSquares; ++square)
      store_shared(chunk_of(buffer, row, square), vectors[square]);
  }

  // One step, which starts at `token` of the fragment's `tokens`.
  template <class Pack>
  __device__ void send(Buffer& buffer, const float* values, const Work& work, uint32_t row, int token,
                       int tokens, Pack pack) const {
    const int group = row / kGroupWeights, own_weight = row % kGroupWeights;
#pragma unroll
    for (int square = 0; square < kSquares; ++square, values += 8) {
      stmatrix_x4_trans(chunk_of(buffer, row, square), pack(values[0], values[1]), pack(values[2], values[3]),
                        pack(values[4], values[5]), pack(values[6], values[7]));
    }
    fence_proxy_async();
    // Only the lane that issued a store can wait for it.
    if (elect_one()) tma_store_wait_read<kBuffers - 2>();
    // Unlike bar.sync, this lets that lane come late. Barrier 0 is that of __syncthreads.
    asm volatile("barrier.sync %0, %1;" ::"r"(1 + group), "n"(kWarpgroupThreads) : "memory");

    const int own_token = own_weight / kFragmentRows * kBoxTokens;
    if (elect_one()) {
      // The tokens beyond the tile's width are another tile's.
      if (token + own_token < tokens) {
        tma_store(buffer.atoms[0][own_token], args_.epilogue.map,
                  {work.row + group * kGroupWeights, work.col + token + own_token, work.inner_batch,
                   work.outer_batch});
      }
      tma_store_commit();
    }
  }

  const Args& args_;
  Output<Args> output_;
  uint32_t bias_bits_[2];
  uint32_t steps_ = 0;
};

}  // namespace tw
