// From codes to pairs of 16-bit floats, exactly, by moving bits. The conversion instructions run at a quarter
// of the rate of these, or less.
#pragma once

#include "include/elements.cuh"

namespace tw {

template <class Element>
constexpr bool kIsBfloat16 = false;
template <>
inline constexpr bool kIsBfloat16<Bfloat16> = true;

constexpr uint32_t kBothHalves = 0x00010001;

// a x b + c in each half. It is the only arithmetic that Ampere has for bfloat16.
template <class Element>
__device__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kIsBfloat16<Element>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <class Element>
__device__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<Element>(a, b, /*-0*/ 0x8000 * kBothHalves);
}

template <class Element>
__device__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<Element>(a, /*1*/ (kIsBfloat16<Element> ? 0x3f80 : 0x3c00) * kBothHalves, b);
}

// Left to itself, the compiler takes two instructions, since only one operand can be an immediate.
__device__ inline uint32_t masked_or(uint32_t bits, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

// Codes less their zero. Under the exponent at which the fraction's bits count units, a code reads as itself
// plus a power of two, and a subtraction takes that away with the zero. The fraction of float16 has room for
// two nibbles, which saves shifts.
template <class Element>
class Int4Codes {
  // Of a pair's even and odd nibbles: 128; or 1024, and 64 for a nibble that lies four bits higher.
  static constexpr uint32_t kEven = (kIsBfloat16<Element> ? 0x4300 : 0x6400) * kBothHalves;
  static constexpr uint32_t kOdd = kIsBfloat16<Element> ? kEven : 0x5400 * kBothHalves;
  static constexpr int kOddPlace = kIsBfloat16<Element> ? 0 : 4;

 public:
  __device__ explicit Int4Codes(uint32_t zero)
      : minus_{zero * kBothHalves + (kEven | 0x80008000),
               zero * (kBothHalves << kOddPlace) + (kOdd | 0x80008000)} {}

  __device__ uint32_t pair(uint32_t word, int index) const {
    const int place = index % 2 * kOddPlace;
    const uint32_t biased =
        masked_or(word >> 4 * index - place, 0xf * kBothHalves << place, index % 2 ? kOdd : kEven);
    return add_pairs<Element>(biased, minus_[index % 2]);
  }

 private:
  uint32_t minus_[2];
};

// An e2m1 whose exponent and fraction become the last bits of a wider exponent and the first of its fraction
// keeps its value, subnormals too, but for this power of two.
template <class Element>
constexpr int kE2m1Shortfall = kIsBfloat16<Element> ? 126 : 14;

// One multiplication makes two copies of each nibble: one puts the sign in its place, and one the rest.
template <class Element>
__device__ uint32_t e2m1_pair(uint32_t word, int index) {
  constexpr int kFirstBit = kIsBfloat16<Element> ? 6 : 9;
  const int place = index % 2 * 4;
  const uint32_t nibbles = word >> index / 2 * 8 & 0xf * kBothHalves << place;
  return nibbles * ((1 << 15 | 1 << kFirstBit - 1) >> place) & (0x8000 | 7 << kFirstBit) * kBothHalves;
}

// The same for two of a word's four e4m3. A NaN comes out as a number.
template <class Element>
constexpr int kE4m3Shortfall = kIsBfloat16<Element> ? 120 : 8;

template <class Element>
__device__ uint32_t e4m3_pair(uint32_t word, int index) {
  constexpr int kFirstBit = kIsBfloat16<Element> ? 4 : 7;
  // A selector's top bit fills its byte with the sign.
  uint32_t extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(index ? 0xb3a2 : 0x9180));
  return extended << kFirstBit & (0x8000 | 0x7f << kFirstBit) * kBothHalves;
}

// d += a x b: 16 x 8 x 16, by one warp. With c apart from d, sums that start from zero take no moves.
template <class Element>
__device__ void mma_pairs(float4& d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const float4 c = d;
  if constexpr (kIsBfloat16<Element>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%10, %11, %12, %13};"
        : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(c.x), "f"(c.y), "f"(c.z),
          "f"(c.w));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%10, %11, %12, %13};"
        : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(c.x), "f"(c.y), "f"(c.z),
          "f"(c.w));
  }
}

__device__ constexpr uint32_t bfloat16_powers_of_two(int exponent) {
  return (127 + exponent << 7) * kBothHalves;
}

__device__ constexpr float power_of_two(int exponent) {
  return exponent == 0  ? 1.0f
         : exponent > 0 ? 2.0f * power_of_two(exponent - 1)
                        : 0.5f * power_of_two(exponent + 1);
}

}  // namespace tw
