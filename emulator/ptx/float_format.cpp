#include "ptx/float_format.h"

#include <algorithm>
#include <cmath>

namespace emulator {
namespace {

constexpr uint64_t ones(int count) { return (uint64_t{1} << count) - 1; }
int bias_of(const FloatFormat& format) { return ones(format.exponent_bits - 1); }
int padding_of(const FloatFormat& format) {
  return format.bits - 1 - format.exponent_bits - format.mantissa_bits;
}
double power_of_two(int exponent) { return std::bit_cast<double>(uint64_t(exponent + 1023) << 52); }

bool rounds_outward(Rounding rounding, bool negative, uint64_t kept, uint64_t dropped, uint64_t half) {
  switch (rounding) {
    case Rounding::kNearestEven: return dropped + (kept & 1) > half;
    case Rounding::kNearestAway: return dropped >= half;
    case Rounding::kDown: return negative && dropped != 0;
    case Rounding::kUp: return !negative && dropped != 0;
    default: return false;
  }
}

}  // namespace

double FloatFormat::decode(uint64_t code) const {
  if (this == &kF64) return std::bit_cast<double>(code);
  if (this == &kF32) return as_float(code);
  const uint64_t mantissa = code >> padding_of(*this) & ones(mantissa_bits);
  const uint64_t exponent = code >> (bits - 1 - exponent_bits) & ones(exponent_bits);
  const double sign = code & sign_bit() ? -1 : 1;
  if (exponent == ones(exponent_bits)) {
    if (has_infinity) return mantissa == 0 ? sign * INFINITY : NAN;
    if (mantissa == ones(mantissa_bits)) return NAN;
  }
  const int64_t significand = mantissa | uint64_t{exponent != 0} << mantissa_bits;
  return sign * significand * power_of_two(std::max<int>(exponent, 1) - bias_of(*this) - mantissa_bits);
}

uint64_t FloatFormat::encode(double value, Rounding rounding, bool saturate) const {
  const uint64_t wide = std::bit_cast<uint64_t>(value);
  if (this == &kF64) return wide;
  const int padding = padding_of(*this);
  const uint64_t nan = ones(exponent_bits + mantissa_bits);
  if (std::isnan(value)) return nan << padding;

  const bool negative = std::signbit(value);
  const int wide_exponent = wide >> 52 & ones(11);
  const uint64_t significand = (wide & ones(52)) | uint64_t{wide_exponent != 0} << 52;
  const int exponent = wide_exponent - 1023 + bias_of(*this);
  const int dropped_bits = std::min(52 - mantissa_bits + std::max(1 - exponent, 0), 63);
  const uint64_t kept = significand >> dropped_bits;
  // The significand's leading one, and any carry out of the rounding, add into the exponent field.
  uint64_t magnitude = (uint64_t(std::max(exponent - 1, 0)) << mantissa_bits) + kept;
  magnitude += rounds_outward(rounding, negative, kept, significand & ones(dropped_bits),
                              uint64_t{1} << (dropped_bits - 1));

  const uint64_t overflow = has_infinity ? ones(exponent_bits) << mantissa_bits : nan;
  if (magnitude >= overflow) {
    const bool inward =
        rounding == Rounding::kTowardZero || rounding == (negative ? Rounding::kUp : Rounding::kDown);
    magnitude = saturate || (inward && !std::isinf(value)) ? overflow - 1 : overflow;
  }
  return (negative ? sign_bit() : 0) | magnitude << padding;
}

uint64_t FloatFormat::flush(uint64_t code) const {
  const bool subnormal = (code >> (bits - 1 - exponent_bits) & ones(exponent_bits)) == 0;
  return subnormal ? code & sign_bit() : code;
}

}  // namespace emulator
