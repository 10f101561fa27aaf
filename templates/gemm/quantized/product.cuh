// A warp's product of 32 rows of quantised weights and up to 32 rows of x, here called tokens, after Marlin.
//
// Codes go from shared memory to the MMAs through registers alone. The weights are the MMAs' rows, so that a
// lane has the sums of the very rows whose scales it holds. An MMA does not mind the order of K, if both
// operands agree on it. So a lane takes 32 neighbours along K, which are one load of codes and lie in one
// group, or two.
#pragma once

#include "gemm/epilogue/staging.cuh"
#include "gemm/product/warp_tile.cuh"
#include "gemm/quantized/decoders.cuh"
#include "gemm/quantized/split_k.cuh"

namespace tw {

template <class Args, class Element, class Rows>
class QuantizedProduct : public WarpTile<QuantizedStage, 1, 4> {
  static constexpr int kFragments = kCols / kFragmentRows, kLaneRows = 2 * kFragments;
  static constexpr int kStepTokens = 8, kSteps = kRows / kStepTokens;
  static constexpr int kLaneCodes = 32, kSlices = kLaneCodes / kWordCodes;
  using Sums = float4[kSteps][kFragments];

 public:
  static constexpr bool kDecodes = true;

  __device__ explicit QuantizedProduct(const Args& args) : args_(args) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      codes_at_[i] = kept(Stage::codes_at(tile_row(i), lane_index() % 4));
      scales_[i] = RowScales(args.loader.packing, tile_row(i), lane_index() % 4 * kLaneCodes);
    }
  }

  __device__ void begin(const Work& work) {
    tokens_ = Rows::count(args_, work);
#pragma unroll
    for (int i = 0; i < kSteps * kFragments; ++i) acc_[i / kFragments][i % kFragments] = {};
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const WeightRun run = half_of(args_, work, tile_row(i) / Stage::kHalfRows);
      const int row = min(run.first_row + tile_row(i) % Stage::kHalfRows, args_.loader.packing.rows - 1);
      factors_[i] = load_factor(args_.loader.packing, run.matrix, row);
    }
  }

  // Each kind of weights has a loop for up to 16 tokens and one for more. Choices within a loop cost it a
  // tenth.
  template <class Loop>
  __device__ void with_decoder(Loop loop) {
    const auto& packing = args_.loader.packing;
    const auto run = [&](auto decoder) {
      gain_ = power_of_two(decoder.kShortfall);
      if (args_.product.added_splits) return;
      if (tokens_ > kRows / 2) {
        loop(Decoding<decltype(decoder), kSteps>(*this));
      } else {
        loop(Decoding<decltype(decoder), kSteps / 2>(*this));
        // The other sums are never stored. Were they to stay zeros, ptxas would write those in each turn.
#pragma unroll
        for (int i = kSteps / 2 * kFragments; i < kSteps * kFragments; ++i) {
          float4& unused = acc_[i / kFragments][i % kFragments];
          asm("" : "=f"(unused.x), "=f"(unused.y), "=f"(unused.z), "=f"(unused.w));
        }
      }
    };
    if (is_fp8(packing)) {
      run(Fp8Decoder<Element>());
    } else if (packing.format == WeightFormat::kInt4 && packing.panel_groups > 1) {
      run(ShortInt4Decoder<Element>());
    } else if (packing.format == WeightFormat::kInt4) {
      run(Int4Decoder<Element>());
    } else if (packing.format == WeightFormat::kMxfp4) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) scales_[i].largest_exponent = __float_as_uint(factors_[i]) >> 23;
      run(Mxfp4Decoder<Element>());
    } else {
      run(Nvfp4Decoder<Element>());
    }
  }

  __device__ void end(const Work& work) {
    holds_result_ = add_up_splits<kThreads>(args_, acc_, tokens_ - lane_index() % 4 * 2);
    holds_result_ &= !work.spare_cols || col() < Stage::kTileN - work.spare_cols;
#pragma unroll
    for (int i = 0; i < kSteps * kFragments; ++i) {
      float4& sums = acc_[i / kFragments][i % kFragments];
      const float upper = factors_[i % kFragments * 2] * gain_,
                  lower = factors_[i % kFragments * 2 + 1] * gain_;
      sums = {__fmul_rn(sums.x, upper), __fmul_rn(sums.y, upper), __fmul_rn(sums.z, lower),
              __fmul_rn(sums.w, lower)};
    }
  }

  __device__ bool holds_result() const { return holds_result_; }

  // The staging tile of those 16 tokens. It is the transpose of the accumulators.
  __device__ void write(StagingTile staging, int first_token, int) const {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int step = i / kFragments, fragment = i % kFragments;
      const int token = step * kStepTokens + lane_index() % 4 * 2,
                col = fragment * kFragmentRows + lane_index() / 4;
      const float4 sums = acc_[first_token / kStepTokens + step][fragment];
      store_shared(staging.address(token, col), sums.x);
      store_shared(staging.address(token + 1, col), sums.y);
      store_shared(staging.address(token, col + 8), sums.z);
      store_shared(staging.address(token + 1, col + 8), sums.w);
    }
  }

 private:
  // A lane has two rows of each fragment. The fragments are neighbours, or a gate's rows and their partners.
  __device__ int tile_row(int index) const {
    const auto& steps = args_.loader;
    return col() / kCols * steps.warp_step + index / 2 * steps.fragment_step +
           (index % 2 * 8 + lane_index() / 4) * steps.row_step;
  }

  // What the main loop sees. A slice is two MMAs deep.
  template <class Decoder, int kSteps_>
  class Decoding {
    static constexpr int kSliceWords = Decoder::kIsFp8 ? 2 : 1, kLoadSlices = 4 / kSliceWords;

   public:
    static constexpr int kSteps = kSteps_;
    static constexpr bool kIsFp8 = Decoder::kIsFp8, kHasLongStrips = Decoder::kHasLongStrips;

    __device__ explicit Decoding(QuantizedProduct& product) : product_(product) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int chunk = slice / kLoadSlices * 8 + lane_index() % 4 * kLoadSlices + slice % kLoadSlices;
        x_at_[slice] = kept(Stage::x_at(lane_index() / 4, chunk));
      }
    }

    __device__ void multiply(uint32_t stage) {
      Sums partial = {};
      uint4 codes[kLaneRows];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (Decoder::starts_group(slice, group_shift_)) read_groups(stage, slice);
        uint32_t weights[2][kFragments][4];
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          if (slice % kLoadSlices == 0)
            codes[i] = in_shared<uint4>(
                stage + product_.codes_at_[i])[slice / kLoadSlices * Stage::kPlaneBytes / kChunkBytes];
          const uint32_t words[] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
#pragma unroll
          for (int pair = 0; pair < 4; ++pair)
            weights[pair / 2][i / 2][pair % 2 * 2 + i % 2] =
                decoders_[i].pair(words + slice % kLoadSlices * kSliceWords, pair);
        }
        accumulate(Decoder::kScalesSums ? partial : product_.acc_, weights,
                   in_shared<uint4>(stage + x_at_[slice]));
      }
      if constexpr (Decoder::kScalesSums) {
#pragma unroll
        for (int i = 0; i < kSteps * kFragments; ++i) {
          const float4 own = partial[i / kFragments][i % kFragments];
          float4& total = product_.acc_[i / kFragments][i % kFragments];
          const float upper = decoders_[i % kFragments * 2].scale,
                      lower = decoders_[i % kFragments * 2 + 1].scale;
          total = {fmaf(own.x, upper, total.x), fmaf(own.y, upper, total.y), fmaf(own.z, lower, total.z),
                   fmaf(own.w, lower, total.w)};
        }
      }
    }

   private:
    __device__ void read_groups(uint32_t stage, int slice) {
      if (has_zeros_) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) decoders_[i].read_zero(product_.scales_[i], stage, slice);
      }
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) decoders_[i].read_scale(product_.scales_[i], stage, slice);
    }

    static __device__ void accumulate(Sums& sums, const uint32_t (&weights)[2][kFragments][4],
                                      const uint4* first_x) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 x = first_x[Stage::x_at(step * kStepTokens, 0) / kChunkBytes];
#pragma unroll
        for (int i = 0; i < kFragments; ++i) mma_pairs<Element>(sums[step][i], weights[0][i], x.x, x.y);
#pragma unroll
        for (int i = 0; i < kFragments; ++i) mma_pairs<Element>(sums[step][i], weights[1][i], x.z, x.w);
      }
    }

    QuantizedProduct& product_;
    // Each barrier would have the arguments read again.
    const bool has_zeros_ = product_.args_.loader.packing.has_zeros;
    const int group_shift_ = product_.args_.loader.packing.group_shift;
    uint32_t x_at_[kSlices];
    Decoder decoders_[kLaneRows];
  };

  const Args& args_;
  uint32_t codes_at_[kLaneRows];
  RowScales scales_[kLaneRows];
  Sums acc_;
  float factors_[kLaneRows], gain_;
  int tokens_;
  bool holds_result_;
};

}  // namespace tw
