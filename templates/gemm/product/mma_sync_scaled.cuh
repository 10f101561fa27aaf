// fp8 on the warp-level MMA, with its scales. Tensor cores keep only about 13 bits of a sum of fp8 products,
// so each k-block of 128 is summed apart and then added to the total in true float32.
#pragma once

#include "gemm/product/mma_sync.cuh"
#include "gemm/product/scales.cuh"

namespace tw {

// For GPUs without fp8: 32 of K as two float16 MMAs. Both operands are dealt out to them alike.
template <class HalfMma>
struct WidenedMma {
  using Accumulator = FloatAccumulator;

  static __device__ void issue(Accumulator& d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    issue_half(d, widen(a[0]), widen(a[1]), widen(b0));
    issue_half(d, widen(a[2]), widen(a[3]), widen(b1));
  }

 private:
  static __device__ void issue_half(Accumulator& d, uint2 upper, uint2 lower, uint2 b) {
    HalfMma::issue(d, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  }

  // Four e4m3 to float16, by moving their bits one place down. That is exact, subnormals too, but leaves them
  // 2^8 too small. A magnitude of all ones is NaN: its carry fills the exponent's new top bit.
  static __device__ uint2 widen(uint32_t bytes) {
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t magnitudes = bytes & ~kSigns;
    const uint32_t extended = magnitudes | ((magnitudes + 0x01010101) & kSigns);
    const uint32_t high = (bytes & kSigns) | (extended >> 1 & ~kSigns), low = bytes << 7 & kSigns;
    return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
  }
};

// Block scales apply to each k-block, and those of rows and columns at the end. Mma's sums are kGain too
// small.
template <class Args, class Mma, int kGain, class Stage, int kWarpsM, int kWarpsN>
class ScaledMmaProduct : public MmaProduct<Mma, Stage, kWarpsM, kWarpsN> {
  using Base = MmaProduct<Mma, Stage, kWarpsM, kWarpsN>;
  using Base::acc_;
  using Base::kAcross;
  using Base::kDown;
  static_assert(Stage::kTileK == kScaleBlock && kScaleBlock % Base::kCols == 0);

 public:
  __device__ explicit ScaledMmaProduct(const Args& args) : args_(args) {}

  __device__ void begin(const Work& work) {
    Base::begin(work);
    const int row = own_row(work), col = work.col + Base::col();
    scale_a_ = args_.product.scale_a.address + row * args_.product.scale_a.row_bytes +
               work.first_k_block * args_.product.scale_a.col_bytes;
    scale_b_ = args_.product.scale_b.address + col / kScaleBlock * args_.product.scale_b.row_bytes +
               work.first_k_block * args_.product.scale_b.col_bytes;
    // With k = 0 there is still one k-block, but it has no scales.
    scaled_rows_ = args_.product.blockwise && args_.k > 0 && col < args_.n ? args_.m - row : 0;
  }

  // The scales are asked for in the first slice, and have arrived by the last.
  __device__ void multiply(const typename Base::Fragments& fragments, int slice) {
    if (slice == 0) {
      read_rows(row_scales_, scale_a_, scaled_rows_);
      block_scale_ = read(scale_b_, scaled_rows_ > 0);
      scale_a_ += args_.product.scale_a.col_bytes;
      scale_b_ += args_.product.scale_b.col_bytes;
      Base::clear(partial_);
    }
    Base::accumulate(partial_, fragments);
    if (slice == Base::kSlices - 1) {
      for_each_value([&](int i, int j, int value) {
        const float scale = row_scales_[2 * i + value / 2] * block_scale_;
        acc_[i][j].registers[value] += partial_[i][j].registers[value] * scale;
      });
    }
  }

  __device__ void end(const Work& work) {
    if (args_.product.blockwise && kGain == 1) return;
    const int row = own_row(work), col = work.col + Base::col() + lane_index() % 4 * 2;
    const int rows = args_.product.blockwise ? 0 : args_.m - row,
              cols = args_.product.blockwise ? 0 : args_.n - col;
    read_rows(row_scales_, args_.product.scale_a.address + row * args_.product.scale_a.row_bytes, rows);
    float col_scales[2 * kAcross];
#pragma unroll
    for (int j = 0; j < 2 * kAcross; ++j) {
      const int right = j / 2 * 8 + j % 2;
      col_scales[j] =
          kGain *
          read(args_.product.scale_b.address + (col + right) * args_.product.scale_b.row_bytes, right < cols);
    }
    for_each_value([&](int i, int j, int value) {
      float& sum = acc_[i][j].registers[value];
      sum = __fmul_rn(sum * col_scales[2 * j + value % 2], row_scales_[2 * i + value / 2]);
    });
  }

 private:
  __device__ int own_row(const Work& work) const { return work.row + Base::row() + lane_index() / 4; }

  static __device__ float read(const uint8_t* scale, bool exists) {
    return exists ? load_scale(scale) : 1.0f;
  }

  __device__ void read_rows(float (&scales)[2 * kDown], const uint8_t* first, int rows) const {
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i)
      scales[i] = read(first + 8 * i * args_.product.scale_a.row_bytes, 8 * i < rows);
  }

  template <class Visit>
  static __device__ void for_each_value(Visit visit) {
#pragma unroll
    for (int index = 0; index < kDown * kAcross * 4; ++index) {
      visit(index / 4 / kAcross, index / 4 % kAcross, index % 4);
    }
  }

  const Args& args_;
  typename Base::Accumulator partial_;
  const uint8_t *scale_a_, *scale_b_;
  int scaled_rows_;
  float row_scales_[2 * kDown], block_scale_;
};

}  // namespace tw
