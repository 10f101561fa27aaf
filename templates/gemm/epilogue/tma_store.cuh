// Writes accumulators out through shared memory and TMA, while the producer loads the next tile.
//
// A warp holds fragments of 16 whole rows, and sends them a box at a time through buffers of its own. So no
// warp waits for another, and the buffers are small enough to leave room for one more stage. For each box:
//   1. The warp waits until TMA has read the store that last used the buffer.
//   2. It writes the box with stmatrix, and fences so that TMA will see it.
//   3. One lane starts the store.
//
// The host picks one StorePath for a launch. kPlainTma only rounds to the box's type. kFusedTma adds bias and
// activation, for either 16-bit type. kDirect does too, and stores without TMA, to any type and strides.
#pragma once

#include "gemm/epilogue/columns.cuh"
#include "gemm/epilogue/output.cuh"
#include "include/shared_access.cuh"
#include "include/tile.cuh"
#include "include/tma.cuh"

namespace tw {

// kRolled trades a little speed for shorter code. That suits tcgen05, whose MMAs go on during the epilogue.
template <class Args, class Box, int kBoxesPerWarp, int kWarps, int kTileN, bool kRolled = false>
class TmaStoreEpilogue {
  static constexpr int kBoxValues = Box::kCols / 2, kBoxesPerFragment = kTileN / Box::kCols;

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
    bias_.fetch([&](int col) { return output_.bias_bits(work.col + col); });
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

    if (args_.epilogue.path == StorePath::kPlainTma) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        send(buffers[warp], values_of(box), corner(box),
             [](float x, float y) { return Box::Element::pack(x, y); });
      }
      return;
    }

    // Unrolled over all boxes, the activations would outgrow the instruction cache, so this loop stays
    // rolled. But registers cannot be indexed by a variable, so each box has a branch that picks its values
    // and adds the bias.
    bias_.convert([&](uint32_t bits) { return output_.widen_bias(bits); });
#pragma unroll 1
    for (int box = 0; box < kBoxes; ++box) {
      float values[kBoxValues];
#pragma unroll
      for (int known = 0; known < kBoxes; ++known) {
        if (known == box) add_bias(values, values_of(known), known % kBoxesPerFragment * Box::kCols);
      }
      activate_box(values);
      if (args_.epilogue.path == StorePath::kFusedTma) {
        send(buffers[warp], values, corner(box), [&](float x, float y) { return output_.pack(x, y); });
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
      for (int j = 0; j < 4; ++j) sums[i + j] = values[i + j] + (j % 2 ? bias.y : bias.x);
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

  template <class Pack>
  __device__ void send(WarpBuffers& buffers, const float* values, TmaCoord at, Pack pack) {
    Box& box = buffers.boxes[next_box_];
    next_box_ = (next_box_ + 1) % kBoxesPerWarp;

    // Only the lane that issued a store can wait for it.
    if (elect_one()) tma_store_wait_read<kBoxesPerWarp - 1>();
    __syncwarp();
#pragma unroll
    for (int col = 0; col < Box::kCols; col += 16, values += 8) {
      stmatrix_x4(box.address(lane_index() % 16, col + lane_index() / 16 * 8), pack(values[0], values[1]),
                  pack(values[2], values[3]), pack(values[4], values[5]), pack(values[6], values[7]));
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
    // Half a warp writes 32 bytes in each of four rows, and those must fall on different banks.
    const auto pair_at = [&](uint32_t row, uint32_t pair) -> float2& {
      const uint32_t shift = kRowPairs >= 16 ? row % 4 : row / 2 % 2;
      return buffers.pairs[row * kRowPairs + (pair ^ shift * 4)];
    };

    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBoxValues; i += 2) {
      pair_at(lane_index() / 4 + i / 2 % 2 * 8, i / 4 * 4 + lane_index() % 4) = {values[i], values[i + 1]};
    }
    __syncwarp();

    const int pair = lane_index() % kRowPairs, col = at.col + 2 * pair;
    const int rows = min(Box::kRows, args_.m - at.row);
    uint8_t* address = output_.address(work, at.row + lane_index() / kRowPairs, col);
#pragma unroll kRolled ? 1 : 4
    for (int row = lane_index() / kRowPairs; row < rows; row += kRowsAtOnce) {
      output_.store_pair(address, col, pair_at(row, pair));
      address += kRowsAtOnce * args_.epilogue.out.row_bytes;
    }
  }

  const Args& args_;
  Output<Args> output_;
  Columns<kTileN> bias_;
  uint32_t next_box_ = 0;
};

}  // namespace tw
