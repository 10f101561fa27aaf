// One warp's decoding of a k-block of quantised weights into an ordinary tile of a stage, for wgmma and
// tcgen05.
//
// A lane takes 32 codes of a row at a time. They wait, with their scale, in the very 64 bytes that their
// values will fill, so all of a tile's loads are in flight together and take no registers. No lane touches
// another's bytes.
#pragma once

#include "gemm/quantized/codes.cuh"
#include "gemm/quantized/packing.cuh"
#include "include/cp_async.cuh"
#include "include/fp8.cuh"
#include "include/shared_access.cuh"
#include "include/tma.cuh"

namespace tw {

// The tile holds kHalves runs of the weights' rows, from `first_half` on.
template <class Args, class Tile, int kHalves>
class DecodedTile {
  using Element = typename Tile::Element;
  using Layout = OperandLayout<Tile>;
  static constexpr int kLaneCodes = 32, kPassRows = kStripRows, kHalfRows = Tile::kRows / kHalves;
  static constexpr int kPassBytes = kPassRows * Tile::kSwizzleBytes;
  static_assert(Tile::kKMajor && Tile::kCols == 2 * kLaneCodes && Tile::kAtoms == 1);

  enum Word { kScale, kZero, kFactor };

 public:
  __device__ DecodedTile(const Args& args, Tile& tile, const Work& work, int k_block, int first_half = 0)
      : args_(args),
        packing_(args.loader.packing),
        work_(work),
        own_(shared_address(&tile) + Layout::stored(lane_index() / 2, lane_index() % 2 * kLaneCodes)),
        k_(k_block * Tile::kCols + lane_index() % 2 * kLaneCodes),
        first_half_(first_half) {}

  // Rows past the edge keep whatever they held. No result depends on them.
  __device__ void start() const {
    const int step = kPassRows * args_.loader.row_step;
#pragma unroll 1
    for (int half = 0; half < kHalves; ++half) {
      const uint8_t* const matrix = half_of(args_, work_, first_half_ + half).matrix;
      int row = own_row(half);
      const uint8_t* const strips = matrix + strips_offset(packing_, k_ / kPanel);
      const uint8_t* codes = matrix + codes_offset(packing_, row, k_);
      uint32_t scale = scale_offset(packing_, row, k_ % kPanel) & ~3,
               zero = zero_offset(packing_, row, k_ % kPanel) & ~3;
      uint32_t own = own_ + half * kHalfRows * Tile::kSwizzleBytes;
#pragma unroll 1
      for (const int end = min(packing_.rows, row + kHalfRows / kPassRows * step); row < end;
           row += step, own += kPassBytes) {
        cp_async(own, codes, 1, 0);
        cp_async_word(word_at(own, kScale), strips + scale, true);
        if (is_fp8(packing_)) cp_async(chunk_at(own, 1), codes + kChunkBytes, 1, 0);
        if (packing_.has_zeros) cp_async_word(word_at(own, kZero), strips + zero, true);
        if (packing_.format == WeightFormat::kNvfp4)
          cp_async_word(word_at(own, kFactor), matrix + factor_offset(packing_, row), true);
        codes += step * int64_t{packing_.row_bytes};
        scale += args_.loader.row_step * packing_.strip_bytes;
        zero += args_.loader.row_step * packing_.strip_bytes;
      }
    }
  }

  // It waits for all of this thread's copies. The warp may then hand the stage over.
  __device__ void finish() const {
    cp_async_commit();
    cp_async_wait<0>();
#pragma unroll 1
    for (int half = 0; half < kHalves; ++half) {
      // Strips start on whole words, so these hold for every pass.
      const int scale_shift = 8 * (scale_offset(packing_, own_row(half), k_ % kPanel) % 4);
      const int zero_shift = 8 * (zero_offset(packing_, own_row(half), k_ % kPanel) % 4);
      const uint32_t first = own_ + half * kHalfRows * Tile::kSwizzleBytes;
#pragma unroll 1
      for (uint32_t own = first; own != first + kHalfRows / kPassRows * kPassBytes; own += kPassBytes)
        decode(own, scale_shift, zero_shift);
    }
    fence_proxy_async();
    __syncwarp();
  }

 private:
  __device__ int own_row(int half) const {
    return half_of(args_, work_, first_half_ + half).first_row + lane_index() / 2 * args_.loader.row_step;
  }

  static __device__ uint32_t chunk_at(uint32_t own, int chunk) { return own ^ chunk * kChunkBytes; }

  // Eight lanes' chunks cover all the banks, so each eight take the words in another order.
  static __device__ uint32_t word_at(uint32_t own, Word word) {
    return chunk_at(own, 2) + (word + lane_index() / 8) % 4 * sizeof(uint32_t);
  }

  static __device__ uint32_t read(uint32_t own, Word word) {
    uint32_t bits;
    load_shared(bits, word_at(own, word));
    return bits;
  }

  // The codes become exact numbers, and each half of them has a scale.
  __device__ void decode(uint32_t own, int scale_shift, int zero_shift) const {
    uint4 codes;
    load_shared(codes, own);
    const uint32_t scales = read(own, kScale) >> scale_shift;
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    uint32_t pairs[kLaneCodes / 2];
    float first, second;
    if (packing_.format == WeightFormat::kInt4) {
      const int next = packing_.group_shift == 4;
      const uint32_t zeros = packing_.has_zeros ? read(own, kZero) >> zero_shift : kSymmetricZero * 0x0101;
      const Int4Codes<Element> groups[] = {Int4Codes<Element>(zeros & 0xff),
                                           Int4Codes<Element>(zeros >> 8 * next & 0xff)};
#pragma unroll
      for (int i = 0; i < kLaneCodes / 2; ++i) pairs[i] = groups[i / 8].pair(words[i / 4], i % 4);
      first = widen_float_bits(scales, packing_.scale_type);
      second = next ? widen_float_bits(scales >> 16, packing_.scale_type) : first;
    } else if (is_fp8(packing_)) {
      uint4 more;
      load_shared(more, chunk_at(own, 1));
      const uint32_t all[] = {codes.x, codes.y, codes.z, codes.w, more.x, more.y, more.z, more.w};
#pragma unroll
      for (int i = 0; i < kLaneCodes / 2; ++i) pairs[i] = widen_e4m3x2(all[i / 2] >> i % 2 * 16, Element());
      first = __uint_as_float(scales);
      if constexpr (!kIsBfloat16<Element>) balance(pairs, first);
      second = first;
    } else {
      const uint32_t gain =
          Element::pack(power_of_two(kE2m1Shortfall<Element>), power_of_two(kE2m1Shortfall<Element>));
#pragma unroll
      for (int i = 0; i < kLaneCodes / 2; ++i)
        pairs[i] = multiply_pairs<Element>(e2m1_pair<Element>(words[i / 4], i % 4), gain);
      first = second = widen_e8m0(scales & 0xff);
      if (packing_.format == WeightFormat::kNvfp4) {
        const float factor = __uint_as_float(read(own, kFactor));
        first = widen_e4m3(scales) * factor;
        second = widen_e4m3(scales >> 8) * factor;
      }
    }
    write(own, 0, pairs, first);
    write(own, 2, pairs + kLaneCodes / 4, second);
  }

  // An fp8 scale is a 448th of the largest weight, and often a subnormal of float16, with few bits left. The
  // codes can give it a power of two and stay exact.
  static __device__ void balance(uint32_t (&pairs)[kLaneCodes / 2], float& scale) {
    constexpr float kGain = power_of_two(kE4m3Shortfall<Element>);
    const bool is_small = fabsf(scale) < 1.0f;
    const uint32_t loss = is_small ? Element::pack(1.0f / kGain, 1.0f / kGain) : Element::pack(1.0f, 1.0f);
#pragma unroll
    for (uint32_t& pair : pairs) pair = multiply_pairs<Element>(pair, loss);
    if (is_small) scale *= kGain;
  }

  // The scale is the sum of two 16-bit numbers, so that rounding it adds next to nothing to rounding the
  // value.
  static __device__ void write(uint32_t own, int first_chunk, const uint32_t* pairs, float scale) {
    const uint32_t high = Element::pack(scale, scale);
    const float rest = scale - Element{static_cast<uint16_t>(high)}.widen();
    const uint32_t low = Element::pack(rest, rest);
    const auto value = [&](int i) {
      return fma_pairs<Element>(pairs[i], high, multiply_pairs<Element>(pairs[i], low));
    };
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      store_shared(chunk_at(own, first_chunk + i / 4),
                   uint4{value(i), value(i + 1), value(i + 2), value(i + 3)});
  }

  const Args& args_;
  const decltype(Args::loader.packing)& packing_;
  const Work& work_;
  const uint32_t own_, k_;
  const int first_half_;
};

}  // namespace tw
