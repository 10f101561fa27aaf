// The two ways in which a consumer warpgroup sums a tile over K. Each calls `all_issued` as soon as it has
// no more use for the tensor cores.
#pragma once

#include "gemm/epilogue/columns.cuh"
#include "gemm/epilogue/scales.cuh"
#include "gemm/scheduler/work.cuh"
#include "include/pipeline.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// The descriptors of one stage's operands, with A from `first_row` on.
template <class Stage>
struct StageDescriptors {
  using A = typename Stage::A;
  using B = typename Stage::B;

  __device__ StageDescriptors(const Stage* stages, int stage, int first_row)
      : start(descriptor_start(stages) + stage * (sizeof(Stage) / kDescriptorUnit)),
        a(start, A::offset_of(first_row, 0)),
        b(start, sizeof(A)) {}

  uint32_t start;
  MatrixDescriptor<A> a;
  MatrixDescriptor<B> b;
};

// Tensor cores keep the whole sum. Each step is issued before the last is awaited, so they never run dry.
template <class Args, class Mma>
class PipelinedProduct {
 public:
  __device__ explicit PipelinedProduct(const Args&) {}

  template <int kFragments, class Stage, class Ring, class Callback>
  __device__ void compute(typename Mma::Fragment (&accumulator)[kFragments], const Stage* stages, Ring& ring,
                          typename Ring::State& cursor, const Work& work, int first_row,
                          Callback all_issued) const {
    // Returns the stage that it leaves in flight.
    const auto issue_step = [&](bool accumulate) {
      const int stage = cursor.stage;
      const StageDescriptors<Stage> operands(stages, stage, first_row);
      ring.consumer_wait(cursor);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < Stage::kTileK; k += Mma::kK) {
#pragma unroll
        for (int fragment = 0; fragment < kFragments; ++fragment) {
          Mma::issue(accumulator[fragment], operands.a.at(fragment * kWgmmaM, k), operands.b.at(0, k),
                     accumulate || k > 0);
        }
      }
      wgmma_commit();
      cursor.advance();
      return stage;
    };

    // The first step overwrites the accumulator, which saves clearing it.
    int in_flight = issue_step(false);
#pragma unroll 1
    for (int left = work.steps - 1; left != 0; --left) {
      const int issued = issue_step(true);
      wgmma_wait<1>();
      ring.consumer_release(in_flight);
      in_flight = issued;
    }
    all_issued();
    wgmma_wait<0>();
    ring.consumer_release(in_flight);
#pragma unroll
    for (auto& fragment : accumulator) fence_operand(fragment);
  }
};

// The scales of one step for the two rows that a lane has of each fragment. They are fetched a step ahead.
// Rows and columns past the edge borrow the last one's.
template <class Args, int kFragments>
class StepScales {
 public:
  __device__ StepScales(const Args& args, const Work& work, int first_row) : args_(args) {
    const int lane_row = work.row + first_row + warp_index() % kWarpgroupWarps * 16 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int row = min(lane_row + i / 2 * kWgmmaM + i % 2 * 8, args.m - 1);
      a_sources_[i] = args.scale_a + row * args.scale_a_row_bytes + work.first_step * args.scale_a_step_bytes;
    }
    const int block = min(work.col, args.n - 1) / kScaleBlock;
    b_source_ = args.scale_b + block * args.scale_b_col_bytes + work.first_step * args.scale_b_step_bytes;
    fetch();
  }

  __device__ void fetch() {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      a_[i] = load_scale(a_sources_[i]);
      a_sources_[i] += args_.scale_a_step_bytes;
    }
    // Scales for single columns do not change along K, and are applied at the end.
    if (args_.blockwise) b_ = load_scale(b_source_);
    b_source_ += args_.scale_b_step_bytes;
  }

  __device__ float of_row(int i) const { return a_[i] * b_; }

 private:
  const Args& args_;
  const uint8_t *a_sources_[2 * kFragments], *b_source_;
  float a_[2 * kFragments], b_ = 1.0f;
};

// With fp8 inputs, tensor cores keep only about 13 bits of a sum. So each step of 128 is summed alone, then
// scaled and added in float32, while the other consumer has the tensor cores.
template <class Args, class Mma>
class PromotedProduct {
 public:
  __device__ explicit PromotedProduct(const Args& args) : args_(args) {}

  template <int kFragments, class Stage, class Ring, class Callback>
  __device__ void compute(typename Mma::Fragment (&accumulator)[kFragments], const Stage* stages, Ring& ring,
                          typename Ring::State& cursor, const Work& work, int first_row,
                          Callback all_issued) const {
    static_assert(Stage::kTileK == kScaleBlock && kScaleBlock % Stage::kTileN == 0, "one scale of B a step");
    constexpr int kValues = Stage::kTileN / 2;

    StepScales<Args, kFragments> next_scales(args_, work, first_row);
    Columns<Stage::kTileN> col_scales;
    col_scales.fetch([&](int col) {
      col = min(work.col + col, args_.n - 1);
      return __float_as_uint(args_.blockwise ? 1.0f
                                             : load_scale(args_.scale_b + col * args_.scale_b_col_bytes));
    });

#pragma unroll
    for (int i = 0; i < kFragments * kValues; ++i) accumulator[i / kValues][i % kValues] = 0.0f;

#pragma unroll 1
    for (int left = work.steps; left != 0; --left, cursor.advance()) {
      const StageDescriptors<Stage> operands(stages, cursor.stage, first_row);
      float scales[2 * kFragments];
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) scales[i] = next_scales.of_row(i);
      if (left > 1) next_scales.fetch();
      ring.consumer_wait(cursor);
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        typename Mma::Fragment partial;
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < Stage::kTileK; k += Mma::kK) {
          Mma::issue(partial, operands.a.at(fragment * kWgmmaM, k), operands.b.at(0, k), k > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_operand(partial);
        if (fragment == kFragments - 1) ring.consumer_release(cursor.stage);
#pragma unroll
        for (int i = 0; i < kValues; ++i)
          accumulator[fragment][i] += partial[i] * scales[2 * fragment + i / 2 % 2];
      }
    }
    all_issued();

    if (args_.blockwise) return;
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float2 scale = col_scales.pair_from(2 * i);
#pragma unroll
      for (auto& fragment : accumulator) {
#pragma unroll
        for (int j = 0; j < 4; ++j) fragment[i + j] *= j % 2 ? scale.y : scale.x;
      }
    }
  }

 private:
  const Args& args_;
};

}  // namespace tw
