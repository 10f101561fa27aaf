// For each kind of weights, how a lane turns its 32 codes of one row of a k-block into operands of an MMA. It
// does so in four slices of eight codes.
//
//   kScalesSums     whether a group is the whole k-block. Its scale then multiplies the sums, in float32,
//                   which takes far fewer instructions than multiplying each weight
//   kShortfall      the sums are 2^this too small
//   starts_group    whether a slice needs another scale, which read_zero and read_scale take from the stage
//   pair(words, i)  pair i of a slice, from its one word of codes, or its two of fp8
#pragma once

#include "gemm/quantized/codes.cuh"
#include "gemm/quantized/stage.cuh"
#include "include/fp8.cuh"

namespace tw {

// Where a lane finds a row's scale and zero in a stage.
class RowScales {
 public:
  RowScales() = default;

  template <class Packing>
  __device__ RowScales(const Packing& packing, int row, int k) : type_(packing.scale_type) {
    const uint32_t strips = QuantizedStage::strips_at(is_fp8(packing));
    scale_ = kept(strips + scale_offset(packing, row, k));
    zero_ = kept(strips + zero_offset(packing, row, k));
    word_ = kept(scale_ & ~3);
    selector_ = kept(selector(scale_));
  }

  template <class Bits>
  __device__ Bits bits(uint32_t stage) const {
    return *in_shared<Bits>(stage + scale_);
  }

  // Of a type that is known only at run time, and without a branch. `group` counts from the lane's first.
  __device__ float any_float(uint32_t stage, int group = 0) const {
    const uint32_t next = scale_ + (type_ == FloatType::kFloat32 ? 4 : 2);
    const uint32_t word = *in_shared<uint32_t>(stage + (group ? next & ~3 : word_));
    const uint32_t bits = __byte_perm(word, 0, group ? selector(next) : selector_);
    const float converted = Float16{static_cast<uint16_t>(bits)}.widen();
    return type_ == FloatType::kFloat16 ? converted : __uint_as_float(bits);
  }

  __device__ uint32_t zero(uint32_t stage, int group) const {
    return in_shared<uint8_t>(stage + zero_)[group];
  }

  int largest_exponent;  // of MXFP4

 private:
  // From a word of scales to the bits of a float32, or of a float16.
  __device__ uint32_t selector(uint32_t offset) const {
    const uint32_t own = offset & 2 ? 0x32 : 0x10;
    return type_ == FloatType::kFloat32 ? 0x3210 : type_ == FloatType::kFloat16 ? own : own << 8 | 0x44;
  }

  FloatType type_;
  uint32_t scale_, zero_, word_, selector_;
};

// What a decoder has unless it says otherwise.
struct Decoder {
  static constexpr bool kIsFp8 = false, kScalesSums = false;
  static constexpr bool kHasLongStrips =
      false;  // a row may have over 16 bytes of scales and zeros in a k-block
  static constexpr int kShortfall = 0;

  static __device__ bool starts_group(int slice, int group_shift) { return slice == 0; }
  __device__ void read_zero(const RowScales&, uint32_t stage, int slice) {}
};

template <class Element>
struct Int4Decoder : Decoder {
  static constexpr bool kScalesSums = true;

  __device__ void read_zero(const RowScales& row, uint32_t stage, int slice) {
    codes = Int4Codes<Element>(row.zero(stage, slice / 2));
  }

  __device__ void read_scale(const RowScales& row, uint32_t stage, int slice) {
    scale = row.any_float(stage, slice / 2);
  }

  __device__ uint32_t pair(const uint32_t* words, int index) const { return codes.pair(*words, index); }

  Int4Codes<Element> codes{kSymmetricZero};
  float scale;
};

// Groups of 16 to 64. The scale is rounded to the activations' type, and so is each weight.
template <class Element>
struct ShortInt4Decoder : Int4Decoder<Element> {
  static constexpr bool kScalesSums = false, kHasLongStrips = true;

  static __device__ bool starts_group(int slice, int group_shift) {
    return slice == 0 || (slice == 2 && group_shift == 4);
  }

  __device__ void read_scale(const RowScales& row, uint32_t stage, int slice) {
    const float wide = row.any_float(stage, slice / 2);
    scales = Element::pack(wide, wide);
  }

  __device__ uint32_t pair(const uint32_t* words, int index) const {
    return multiply_pairs<Element>(this->codes.pair(*words, index), scales);
  }

  uint32_t scales;
};

// The multiplication that a code needs anyway applies its scale too. That is taken against the row's largest,
// which becomes the largest power of two of the activations' type.
template <class Element>
struct Mxfp4Decoder : Decoder {
  static constexpr int kShortfall = -1;

  // A scale is only an exponent. One too small to show becomes 0.
  __device__ void read_scale(const RowScales& row, uint32_t stage, int) {
    constexpr int kTopExponent = kIsBfloat16<Element> ? 254 : 30,
                  kFractionBits = kIsBfloat16<Element> ? 7 : 10;
    constexpr uint32_t kUnits = kBothHalves << kFractionBits;
    const int least = row.largest_exponent - kTopExponent;
    scales = max(int{row.bits<uint8_t>(stage)}, least) * kUnits - least * kUnits;
  }

  __device__ uint32_t pair(const uint32_t* words, int index) const {
    return multiply_pairs<Element>(e2m1_pair<Element>(*words, index), scales);
  }

  uint32_t scales;
};

// An e2m1 times an e4m3 is exact in both types, even where it is subnormal.
template <class Element>
struct Nvfp4Decoder : Mxfp4Decoder<Element> {
  static constexpr int kShortfall = kIsBfloat16<Element> ? 8 : 14;

  static __device__ bool starts_group(int slice, int) { return slice % 2 == 0; }

  __device__ void read_scale(const RowScales& row, uint32_t stage, int slice) {
    if (slice == 0) {
      both = widen_e4m3x2(row.bits<uint16_t>(stage), Element());
      if constexpr (kIsBfloat16<Element>)
        both = multiply_pairs<Element>(both, bfloat16_powers_of_two(kE2m1Shortfall<Element> - kShortfall));
    }
    // Spelt so, the copy becomes part of each multiplication's operand.
    if (slice == 0) {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }"
          : "=r"(this->scales)
          : "r"(both));
    } else {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
          : "=r"(this->scales)
          : "r"(both));
    }
  }

  uint32_t both;
};

// Products of bfloat16 that were 2^120 too small would underflow the sums.
template <class Element>
struct Fp8Decoder : Decoder {
  static constexpr bool kIsFp8 = true, kScalesSums = true;
  static constexpr int kShortfall = kIsBfloat16<Element> ? 0 : kE4m3Shortfall<Element>;

  __device__ void read_scale(const RowScales& row, uint32_t stage, int) { scale = row.bits<float>(stage); }

  __device__ uint32_t pair(const uint32_t* words, int index) const {
    const uint32_t small = e4m3_pair<Element>(words[index / 2], index % 2);
    return kShortfall ? small
                      : multiply_pairs<Element>(small, bfloat16_powers_of_two(kE4m3Shortfall<Element>));
  }

  float scale;
};

}  // namespace tw
