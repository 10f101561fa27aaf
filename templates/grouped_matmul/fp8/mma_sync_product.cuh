// As ScaledMmaProduct, for gathered rows and a tile of weights in two halves. Each staging tile of a warp's
// columns has 16 of either half: see gemm/interleaved_halves.cuh.
#pragma once

#include "gemm/product/mma_sync_scaled.cuh"
#include "grouped_matmul/fp8/scales.cuh"

namespace tw {

// Mma's sums are kGain too small.
template <class Args, class Mma, int kGain, class Stage, int kWarpsM, int kWarpsN>
class ScaledExpertProduct : public MmaProduct<Mma, Stage, kWarpsM, kWarpsN> {
  using Base = MmaProduct<Mma, Stage, kWarpsM, kWarpsN>;
  using Base::acc_;
  using Base::kAcross;
  using Base::kDown;
  using Window = ScaleWindow<Args, 2 * kDown, /*halves*/ 2, /*swapped*/ false>;
  static_assert(Stage::kTileK == kScaleBlock);

 public:
  __device__ explicit ScaledExpertProduct(const Args& args) : args_(args), window_(args) {}

  __device__ void begin(const Work& work) {
    Base::begin(work);
    window_.begin(work, 0, [&](int i) { return Base::row() + 8 * i + lane_index() / 4; });
  }

  __device__ void multiply(const typename Base::Fragments& fragments, int slice) {
    if (slice == 0) Base::clear(partial_);
    Base::accumulate(partial_, fragments);
    if (slice != Base::kSlices - 1) return;
    typename Window::Scales scales;
    window_.next(scales);
#pragma unroll
    for (int index = 0; index < kDown * kAcross * 4; ++index) {
      const int i = index / 4 / kAcross, j = index / 4 % kAcross, value = index % 4;
      float& sum = acc_[i][j].registers[value];
      sum = fmaf(partial_[i][j].registers[value], scales[j / 2 % 2][2 * i + value / 2], sum);
    }
  }

  __device__ void end(const Work& work) {
    if (args_.product.blockwise && kGain == 1) return;
#pragma unroll
    for (int own = 0; own < 2 * kAcross; ++own) {
      const int j = own / 2, col = Base::col() / 2 + j / 4 * 16 + j % 2 * 8 + lane_index() % 4 * 2 + own % 2;
      const float scale =
          args_.product.blockwise ? 1.0f : load_scale(weight_scale(args_, work, j / 2 % 2, col));
#pragma unroll
      for (int row = 0; row < 2 * kDown; ++row) {
        float& sum = acc_[row / 2][j].registers[row % 2 * 2 + own % 2];
        sum = __fmul_rn(sum, kGain * scale);
      }
    }
  }

 private:
  const Args& args_;
  Window window_;
  typename Base::Accumulator partial_;
};

}  // namespace tw
