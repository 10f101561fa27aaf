// Writes a tile's rows wherever they belong, on Hopper and Blackwell. TMA cannot: it clips at the tensor's
// edge, not an expert's. So a warp regroups its fragments through shared memory, and stores whole cache lines
// itself.
#pragma once

#include "gemm/epilogue/columns.cuh"
#include "grouped_matmul/result.cuh"
#include "include/barrier.cuh"
#include "include/shared_access.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// The result's rows must start and end on 16 bytes. A consumer warp has one fragment, at Roles::fragment_row,
// and perhaps another kWgmmaM rows below it.
template <class Args, class Box, class Roles, int kTileN>
class ScatterEpilogue {
  static constexpr int kFragmentValues = kTileN / 2;
  static constexpr int kRowLanes = Box::kCols / kVector, kPassRows = kWarpThreads / kRowLanes;
  static constexpr int kPasses = Box::kRows / kPassRows;

 public:
  static constexpr bool kUsesDsmem = false;
  using Buffers = Box[Roles::kConsumerWarps];

  __device__ explicit ScatterEpilogue(const Args& args) : args_(args) {}

  __device__ void init(Barrier&) const {}

  // These loads have the tile's main loop in which to arrive.
  __device__ void begin(const Work& work) {
    const int fragment_row = Roles::fragment_row(consumer_warp());
    const int row = fragment_row + lane_index() / Box::kRows * kWgmmaM + lane_index() % Box::kRows;
    slot_ = row < rows_of(work) ? out_rows(args_).slot_at(work.row + row) : kNoSlot;
    bias_.fetch(
        [&](int col) { return args_.epilogue.bias.address ? bias_bits(args_, work, work.col + col) : 0; });
  }

  // The warp's fragments start at `row` of the tile, kPitch rows apart.
  template <int kPitch, int kFragments>
  __device__ void store(Buffers& boxes, Barrier&, const float (&fragments)[kFragments][kFragmentValues],
                        const Work& work, int warp, int row) {
    static_assert(kFragments <= 2, "a warp's lanes hold the slots of two fragments");
    bias_.convert([&](uint32_t bits) { return widen_float_bits(bits, args_.epilogue.bias.type); });
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (row + fragment * kPitch >= rows_of(work)) return;
      const float* sums = fragments[fragment];
      const Targets targets = targets_of(fragment, work);
      if (args_.epilogue.gated) {
        send<kTileN / 2>(boxes[warp], targets, [&](int i) {
          const float *gate = sums + i, *up = gate + kFragmentValues / 2;
          return float2{swiglu(gate[0], up[0]), swiglu(gate[1], up[1])};
        });
      } else if (args_.epilogue.bias.address) {
        send<kTileN>(boxes[warp], targets, [&](int i) {
          const float2 bias = bias_.pair_from(i / 4 * 8);
          return float2{sums[i] + bias.x, sums[i + 1] + bias.y};
        });
      } else {
        send<kTileN>(boxes[warp], targets, [&](int i) { return float2{sums[i], sums[i + 1]}; });
      }
    }
  }

  __device__ void finish() const { clear_unrouted_rows(args_, consumer_warp(), Roles::kConsumerWarps); }

 private:
  static constexpr int kNoSlot = -1;

  // Where this lane's vectors of a fragment's first box go, and how many columns each row has from there on.
  struct Targets {
    uint8_t* addresses[kPasses];
    int cols_left[kPasses];
  };

  static __device__ int consumer_warp() { return warp_index() - Roles::kLeadingWarps; }
  static __device__ int own_row(int pass) { return pass * kPassRows + lane_index() / kRowLanes; }
  static __device__ int own_col() { return lane_index() % kRowLanes * kVector; }

  __device__ Targets targets_of(int fragment, const Work& work) const {
    const int col = work.col + own_col();
    Targets targets;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int slot = __shfl_sync(~0u, slot_, fragment * Box::kRows + own_row(pass));
      targets.addresses[pass] =
          args_.epilogue.out.address + out_rows(args_).offset(slot) + col * sizeof(uint16_t);
      targets.cols_left[pass] = slot == kNoSlot ? 0 : args_.n - col;
    }
    return targets;
  }

  // `pair_at(i)` gives what becomes of the fragment's values i and i + 1.
  template <int kCols, class PairAt>
  static __device__ void send(Box& box, const Targets& targets, PairAt pair_at) {
    const auto packed = [&](int i) {
      const float2 pair = pair_at(i);
      return Box::Element::pack(pair.x, pair.y);
    };
#pragma unroll
    for (int first = 0; first < kCols; first += Box::kCols) {
      __syncwarp();
#pragma unroll
      for (int col = 0; col < Box::kCols; col += 16) {
        const int i = (first + col) / 2;
        stmatrix_x4(box.address(lane_index() % 16, col + lane_index() / 16 * 8), packed(i), packed(i + 2),
                    packed(i + 4), packed(i + 6));
      }
      __syncwarp();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        float4 vector;
        load_shared(vector.x, vector.y, vector.z, vector.w, box.address(own_row(pass), own_col()));
        if (first < targets.cols_left[pass]) {
          *reinterpret_cast<float4*>(targets.addresses[pass] + first * sizeof(uint16_t)) = vector;
        }
      }
    }
  }

  const Args& args_;
  int slot_;  // of row lane % 16 of fragment lane / 16
  Columns<kTileN> bias_;
};

}  // namespace tw
