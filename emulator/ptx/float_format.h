#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace emulator {

enum class Rounding { kNearestEven, kNearestAway, kTowardZero, kDown, kUp };

// A binary floating-point format. tf32 keeps its 19 bits at the top of a 32-bit word.
struct FloatFormat {
  std::string_view name;
  int bits, exponent_bits, mantissa_bits;
  bool has_infinity = true;

  uint64_t sign_bit() const { return uint64_t{1} << (bits - 1); }
  // Ignores the bits of `code` above the format's own.
  double decode(uint64_t code) const;
  // `saturate` turns what would be infinite into the largest finite value.
  uint64_t encode(double value, Rounding rounding = Rounding::kNearestEven, bool saturate = false) const;
  // A subnormal becomes a zero of the same sign.
  uint64_t flush(uint64_t code) const;
};

inline constexpr FloatFormat kF64{"f64", 64, 11, 52};
inline constexpr FloatFormat kF32{"f32", 32, 8, 23};
inline constexpr FloatFormat kTf32{"tf32", 32, 8, 10};
inline constexpr FloatFormat kF16{"f16", 16, 5, 10};
inline constexpr FloatFormat kBf16{"bf16", 16, 8, 7};
inline constexpr FloatFormat kE4m3{"e4m3", 8, 4, 3, false};
inline constexpr FloatFormat kE5m2{"e5m2", 8, 5, 2};

inline float as_float(uint64_t code) { return std::bit_cast<float>(static_cast<uint32_t>(code)); }

// The hardware has one NaN for the results of float32 arithmetic.
inline uint64_t code_of(float value) { return value == value ? std::bit_cast<uint32_t>(value) : 0x7fffffff; }

}  // namespace emulator
