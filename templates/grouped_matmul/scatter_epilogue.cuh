// Writes a tile's rows wherever they belong, on Hopper. A warp regroups its fragments through
// boxes of shared memory, and stores whole cache lines itself. TMA can take a box only if the result is
// sorted and all 16 rows are the expert's, since it clips at the tensor's edge and not at an expert's.
#pragma once

#include "gemm/epilogue/columns.cuh"
#include "grouped_matmul/result.cuh"
#include "include/shared_access.cuh"
#include "include/tma.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// The result's rows must start and end on 16 bytes. A consumer warp has one fragment, at Roles::fragment_row,
// and perhaps another kWgmmaM rows below it. It has two boxes, to fill one as TMA reads the other.
template <class Args, class Box, class Roles, int kTileN, bool kMayAlternate>
class ScatterEpilogue {
  static constexpr int kValues = kTileN / 2, kBoxesPerWarp = 2;
  static constexpr int kRowLanes = Box::kCols / kVector, kPassRows = kWarpThreads / kRowLanes;
  static constexpr int kPasses = Box::kRows / kPassRows;

 public:
  static constexpr bool kUsesDsmem = false;
  using Buffers = Box[Roles::kConsumerWarps][kBoxesPerWarp];

  __device__ explicit ScatterEpilogue(const Args& args) : args_(args) {}

  __device__ void init(Barrier&) const {
    if (args_.epilogue.has_map) args_.epilogue.map.prefetch();
  }

  // These loads have the tile's main loop in which to arrive.
  __device__ void begin(const Work& work) {
    const int fragment_row = Roles::fragment_row(consumer_warp());
    const int row = fragment_row + lane_index() / Box::kRows * kWgmmaM + lane_index() % Box::kRows;
    index_ = TileRows(args_, work, args_.epilogue.out.by_slot).index(row);
    if (args_.epilogue.weights.address) weight_ = weight_bits(args_, index_);
    if (!args_.epilogue.bias.address) return;
    bias_.fetch([&](int col) { return tile_bias_bits<kTileN>(args_, work, col, alternates()); });
  }

  // The warp's fragments start at `row` of the tile, kPitch rows apart.
  template <int kPitch, int kFragments>
  __device__ void store(Buffers& boxes, Barrier&, const float (&fragments)[kFragments][kValues],
                        const Work& work, int warp, int row) {
    static_assert(kFragments <= 2, "a warp's lanes hold the indices of two fragments");
    // Under a branch, this would make ptxas keep the MMAs' descriptors out of uniform registers.
    bias_.convert([&](uint32_t bits) { return widen_float_bits(bits, args_.epilogue.bias.type); });
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment, row += kPitch) {
      if (row >= rows_of(work)) return;
      uint32_t pairs[kValues / 2];
      finish_and_pack(pairs, fragments[fragment], fragment);
      if (args_.epilogue.has_map && row + Box::kRows <= rows_of(work)) {
        send_by_tma(boxes[warp], pairs, {work.col, work.row + row, 0, 0});
      } else {
        scatter(boxes[warp][next_box_], pairs, work, fragment, rows_of(work) - row);
      }
    }
  }

  // TMA must have read the boxes before the block exits, and its shared memory goes to another.
  __device__ void finish() const {
    clear_unrouted_rows(args_, consumer_warp(), Roles::kConsumerWarps);
    if (elect_one()) tma_store_wait_read<0>();
  }

 private:
  static __device__ int consumer_warp() { return warp_index() - Roles::kLeadingWarps; }

  __device__ bool alternates() const { return kMayAlternate && args_.epilogue.alternates; }

  // Whether the tile's result reaches that column. A GLU leaves half as many as were multiplied.
  __device__ bool has_col(int col) const { return col < kTileN / 2 || !args_.epilogue.gated; }

  template <int kCount, class PairAt>
  __device__ void pack_each(uint32_t (&pairs)[kValues / 2], PairAt pair_at) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = pair_at(i);
      pairs[i / 2] = pack_result(typename Box::Element{}, args_, pair.x, pair.y);
    }
  }

  __device__ void finish_and_pack(uint32_t (&pairs)[kValues / 2], const float (&sums)[kValues],
                                  int fragment) const {
    const float* up = sums + kValues / 2;
    if (args_.epilogue.is_swiglu) {
      pack_each<kValues / 2>(
          pairs, [&](int i) { return float2{swiglu(sums[i], up[i]), swiglu(sums[i + 1], up[i + 1])}; });
      return;
    }
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = sums[i];
    if (args_.epilogue.bias.address) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const float2 bias = bias_.pair_from(i / 4 * 8);
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i + j] += j % 2 ? bias.y : bias.x;
      }
    }
    if (args_.epilogue.gated) {
      gate_and_pack(pairs, values);
    } else if (args_.epilogue.weights.address) {
      // A lane's pairs alternate between two rows, eight apart.
      const float own = row_scale(args_, weight_);
      const int holder = fragment * Box::kRows + lane_index() / 4;
      const float scales[] = {__shfl_sync(~0u, own, holder), __shfl_sync(~0u, own, holder + 8)};
      pack_each<kValues>(pairs, [&](int i) {
        return float2{values[i] * scales[i / 2 % 2], values[i + 1] * scales[i / 2 % 2]};
      });
    } else {
      pack_each<kValues>(pairs, [&](int i) { return float2{values[i], values[i + 1]}; });
    }
  }

  // Where the columns alternate, each of a lane's pairs is a gate and its up. Of eight columns of the result,
  // lane q of a quad then makes q and q + 4, and the quad trades those for 2q and 2q + 1.
  __device__ void gate_and_pack(uint32_t (&pairs)[kValues / 2], const float (&values)[kValues]) const {
    const auto result = [&](int i) {
      const int pair = i / 4 * 8 + i % 2 * 4 + i / 2 % 2 * 2;
      return glu(args_.epilogue.glu, alternates() ? values[pair] : values[i],
                 alternates() ? values[pair + 1] : values[i + kValues / 2]);
    };
    pack_each<kValues / 2>(pairs, [&](int i) { return float2{result(i), result(i + 1)}; });
    if (!alternates()) return;
    const uint32_t holder = lane_index() / 4 * 4 + lane_index() % 2 * 2;
    const uint32_t bytes = lane_index() & 2 ? 0x7632 : 0x5410;
#pragma unroll
    for (int i = 0; i < kValues / 4; ++i) {
      pairs[i] =
          __byte_perm(__shfl_sync(~0u, pairs[i], holder), __shfl_sync(~0u, pairs[i], holder + 1), bytes);
    }
  }

  // Lanes that are still reading the box, or waiting for TMA to, are waited for first.
  static __device__ void fill(Box& box, const uint32_t* pairs) {
    __syncwarp();
#pragma unroll
    for (int col = 0; col < Box::kCols; col += 16, pairs += 4) {
      stmatrix_x4(box.address(lane_index() % 16, col + lane_index() / 16 * 8), pairs[0], pairs[1], pairs[2],
                  pairs[3]);
    }
  }

  __device__ void send_by_tma(Box (&boxes)[kBoxesPerWarp], const uint32_t* pairs, TmaCoord at) {
#pragma unroll
    for (int col = 0; col < kTileN; col += Box::kCols, at.col += Box::kCols) {
      if (!has_col(col)) return;
      Box& box = boxes[next_box_];
      next_box_ = (next_box_ + 1) % kBoxesPerWarp;
      // Only the lane that issued a store can wait for it.
      if (elect_one()) tma_store_wait_read<kBoxesPerWarp - 1>();
      fill(box, pairs + col / 4);
      fence_proxy_async();
      __syncwarp();
      if (elect_one()) {
        tma_store(&box, args_.epilogue.map, at);
        tma_store_commit();
      }
    }
  }

  // A lane takes one vector of each of kPasses rows.
  __device__ void scatter(Box& box, const uint32_t* pairs, const Work& work, int fragment, int rows) const {
    const int own_row = lane_index() / kRowLanes, own_col = lane_index() % kRowLanes * kVector;
    uint8_t* targets[kPasses];
    int cols_left[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + own_row, col = work.col + own_col;
      const int index = __shfl_sync(~0u, index_, fragment * Box::kRows + row);
      targets[pass] = row_address(args_.epilogue.out, index) + col * sizeof(uint16_t);
      cols_left[pass] = row < rows ? args_.n - col : 0;
    }

    if (elect_one()) tma_store_wait_read<kBoxesPerWarp - 1>();
#pragma unroll
    for (int col = 0; col < kTileN; col += Box::kCols) {
      if (!has_col(col)) return;
      fill(box, pairs + col / 4);
      __syncwarp();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        uint4 vector;
        load_shared(vector, box.address(pass * kPassRows + own_row, own_col));
        if (col < cols_left[pass]) *reinterpret_cast<uint4*>(targets[pass] + col * sizeof(uint16_t)) = vector;
      }
    }
  }

  const Args& args_;
  // Of row lane % 16 of fragment lane / 16: its index in the result, and the bits of its routing weight.
  int index_;
  uint32_t weight_;
  Columns<kTileN> bias_ = {};
  uint32_t next_box_ = 0;
};

}  // namespace tw
