// Writes accumulators out through shared memory and TMA, while the producer loads the next tile.
//
// A warp holds fragments of 16 whole rows, and sends them a box at a time through buffers of its own. So no
// warp waits for another, and the buffers are small enough to leave room for one more stage. For each box:
//   1. The warp waits until TMA has read the store that last used the buffer.
//   2. It writes the box with stmatrix, and fences so that TMA will see it.
//   3. One lane starts the store.
//
// The host picks one StorePath for a launch. kPlainTma only rounds to the box's type. kFusedTma adds bias and
// activation, for either 16-bit type, and a residual that it can copy into the box's buffer first. kDirect
// does all that without TMA, for any types and strides.
#pragma once

#include "gemm/epilogue/as_constant.cuh"
#include "gemm/epilogue/columns.cuh"
#include "gemm/epilogue/staged_residual.cuh"
#include "include/shared_access.cuh"
#include "include/tile.cuh"
#include "include/tma.cuh"

namespace tw {

// kRolled trades a little speed for shorter code. That suits tcgen05, whose MMAs go on during the epilogue.
// If kGated, the second half of the columns multiplies the activation of the first.
template <class Args, class Box, int kBoxesPerWarp, int kWarps, int kTileN, bool kRolled = false,
          bool kGated = false>
class TmaStoreEpilogue {
  static constexpr int kBoxValues = Box::kCols / 2,
                       kBoxesPerFragment = kTileN / (kGated ? 2 : 1) / Box::kCols;

  // A launch keeps to one path, so it uses only one of these.
  union WarpBuffers {
    Box boxes[kBoxesPerWarp];
    float2 pairs[Box::kRows * Box::kCols / 2];
  };

 public:
  static constexpr bool kUsesDsmem = false;
  using Buffers = WarpBuffers[kWarps];

  __device__ explicit TmaStoreEpilogue(const Args& args) : args_(args), output_(args) {}

  __device__ void init(Barrier&) const {
    if (args_.epilogue.path != StorePath::kDirect) args_.epilogue.map.prefetch();
  }

  __device__ void begin(const Work& work) {
    if (kGated || args_.epilogue.path == StorePath::kPlainTma) return;
    bias_.fetch([&](int col) { return output_.bias_bits(work.col + col); });
    if (output_.has_residual()) prefetch_residual(work);
  }

  // The warp's fragments start at `row` of the tile, kPitch rows apart.
  template <int kPitch, int kFragments>
  __device__ void store(Buffers& buffers, Barrier&, const float (&fragments)[kFragments][kTileN / 2],
                        const Work& work, int warp, int row) {
    constexpr int kBoxes = kFragments * kBoxesPerFragment;
    const auto corner = [&](int box) {
      return TmaCoord{work.col + box % kBoxesPerFragment * Box::kCols,
                      work.row + row + box / kBoxesPerFragment * kPitch, work.inner_batch, work.outer_batch};
    };
    const auto values_of = [&](int box) {
      return fragments[box / kBoxesPerFragment] + box % kBoxesPerFragment * kBoxValues;
    };

    if (!kGated && args_.epilogue.path == StorePath::kPlainTma) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        send(acquire(buffers[warp]), values_of(box), corner(box),
             [](float x, float y) { return Box::Element::pack(x, y); });
      }
      return;
    }

    // Unrolled over all boxes, the activations would outgrow the instruction cache, so this loop stays
    // rolled.
    if constexpr (!kGated) bias_.convert([&](uint32_t bits) { return output_.widen_bias(bits); });
    const bool by_tma = args_.epilogue.path != StorePath::kDirect;
    const bool copies_residual = !kGated && by_tma && output_.has_residual();
#pragma unroll 1
    for (int box = 0; box < kBoxes; ++box) {
      Box& buffer = acquire(buffers[warp]);
      if (copies_residual) copy_residual(buffer, work, corner(box));

      float values[kBoxValues], ups[kBoxValues];
      as_constant<kBoxes>(box, [&](int known) {
        if constexpr (kGated) {
#pragma unroll
          for (int i = 0; i < kBoxValues; ++i)
            values[i] = values_of(known)[i], ups[i] = values_of(known)[kTileN / 4 + i];
        } else {
          add_bias(values, values_of(known), known % kBoxesPerFragment * Box::kCols);
        }
      });
      activate_box(values);
      if constexpr (kGated) multiply_gate(values, ups);

      if (copies_residual)
        add_staged_residual<false>(output_, values,
                                   [&](int square) { return chunk_of(buffer, 16 * square); });
      if (by_tma) {
        send(buffer, values, corner(box), [&](float x, float y) { return output_.pack(x, y); });
      } else {
        write(buffers[warp], values, work, corner(box));
      }
    }
  }

  // TMA must have read the buffers before the block exits, and its shared memory goes to another.
  __device__ void finish() const {
    if (elect_one()) tma_store_wait_read<0>();
  }

 private:
  __device__ void add_bias(float (&sums)[kBoxValues], const float* values, int col) const {
#pragma unroll
    for (int i = 0; i < kBoxValues; i += 4) {
      const float2 bias = bias_.pair_from(col + 2 * i);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] = __fadd_rn(values[i + j], j % 2 ? bias.y : bias.x);
    }
  }

  // If kRolled, each round activates the first eight values and rotates them to the end, since registers
  // cannot be indexed by the round.
  __device__ void activate_box(float (&values)[kBoxValues]) const {
    constexpr int kAtOnce = kRolled ? 8 : kBoxValues, kOthers = kBoxValues - kAtOnce;
    if constexpr (kOthers == 0) {
      activate(values, args_.epilogue.activation);
    } else if (args_.epilogue.activation != Activation::kIdentity) {
#pragma unroll 1
      for (int done = 0; done < kBoxValues; done += kAtOnce) {
        float first[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) first[i] = values[i];
        activate(first, args_.epilogue.activation);
#pragma unroll
        for (int i = 0; i < kBoxValues; ++i)
          values[i] = i < kOthers ? values[i + kAtOnce] : first[i - kOthers];
      }
    }
  }

  // The whole tile's, by each warpgroup that has a part of it. tcgen05 begins each pass as if it were a tile.
  __device__ void prefetch_residual(const Work& work) const {
    const auto& tile_cols = args_.epilogue.tile_cols;
    if (tile_cols.divide(work.col).remainder != 0) return;
#pragma unroll 1
    for (int row = threadIdx.x % kWarpgroupThreads; row < args_.epilogue.tile_rows; row += kWarpgroupThreads)
      output_.prefetch_residual(work, work.row + row, work.col, tile_cols.value);
  }

  __device__ void copy_residual(Box& box, const Work& work, TmaCoord at) const {
    constexpr int kRowLanes = Box::kCols / kRowVector, kPassRows = kWarpThreads / kRowLanes;
    const uint32_t lane = lane_index();
    const int row = lane / kRowLanes, col = lane % kRowLanes * kRowVector;
    uint4 vectors[Box::kRows / kPassRows];
#pragma unroll
    for (int pass = 0; pass < Box::kRows / kPassRows; ++pass)
      vectors[pass] = output_.fetch_residual_vector(work, at.row + row + pass * kPassRows, at.col + col);
#pragma unroll
    for (int pass = 0; pass < Box::kRows / kPassRows; ++pass)
      store_shared(box.address(row + pass * kPassRows, col), vectors[pass]);
  }

  __device__ Box& acquire(WarpBuffers& buffers) {
    Box& box = buffers.boxes[next_box_];
    next_box_ = (next_box_ + 1) % kBoxesPerWarp;
    // Only the lane that issued a store can wait for it.
    if (elect_one()) tma_store_wait_read<kBoxesPerWarp - 1>();
    __syncwarp();
    return box;
  }

  // What the lane gives stmatrix, for the 16 columns from `col` on.
  static __device__ uint32_t chunk_of(const Box& box, int col) {
    return box.address(lane_index() % 16, col + lane_index() / 16 * 8);
  }

  template <class Pack>
  __device__ void send(Box& box, const float* values, TmaCoord at, Pack pack) const {
#pragma unroll
    for (int col = 0; col < Box::kCols; col += 16, values += 8) {
      stmatrix_x4(chunk_of(box, col), pack(values[0], values[1]), pack(values[2], values[3]),
                  pack(values[4], values[5]), pack(values[6], values[7]));
    }
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
      tma_store(&box, args_.epilogue.map, at);
      tma_store_commit();
    }
  }

  // Without TMA. Regroups the values by rows, so that each store instruction covers whole sectors.
  __device__ void write(WarpBuffers& buffers, const float (&values)[kBoxValues], const Work& work,
                        TmaCoord at) const {
    constexpr int kRowPairs = Box::kCols / 2, kRowsAtOnce = kWarpThreads / kRowPairs;
    // A residual's loads cannot pass a store, so those of several rows go first.
    constexpr int kPairs = kRolled ? 2 : 4;
    // Half a warp writes 32 bytes in each of four rows, and those must fall on different banks.
    const auto pair_at = [&](uint32_t row, uint32_t pair) -> float2& {
      const uint32_t shift = kRowPairs >= 16 ? row % 4 : row / 2 % 2;
      return buffers.pairs[row * kRowPairs + (pair ^ shift * 4)];
    };

    const uint32_t lane = lane_index();
#pragma unroll
    for (int i = 0; i < kBoxValues; i += 2) {
      pair_at(lane / 4 + i / 2 % 2 * 8, i / 4 * 4 + lane % 4) = {values[i], values[i + 1]};
    }
    __syncwarp();

    const int pair = lane % kRowPairs, col = at.col + 2 * pair;
    const int rows = min(Box::kRows, args_.m - at.row);
    uint8_t* address = output_.address(work, at.row + lane / kRowPairs, col);
#pragma unroll 1
    for (int row = lane / kRowPairs; row < rows; row += kPairs * kRowsAtOnce) {
      float pairs[2 * kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float2 both = pair_at(row + i * kRowsAtOnce, pair);
        pairs[2 * i] = both.x, pairs[2 * i + 1] = both.y;
      }
      if constexpr (!kGated)
        output_.template apply_residual<PairsDown<kRowsAtOnce>>(pairs, work, at.row + row, col);
#pragma unroll
      for (int i = 0; i < kPairs; ++i, address += kRowsAtOnce * args_.epilogue.out.row_bytes) {
        if (row + i * kRowsAtOnce < rows) output_.store_pair(address, col, {pairs[2 * i], pairs[2 * i + 1]});
      }
    }
  }

  const Args& args_;
  Output<Args> output_;
  Columns<kTileN> bias_;
  uint32_t next_box_ = 0;
};

}  // namespace tw
