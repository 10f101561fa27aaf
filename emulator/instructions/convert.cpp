// cvt
#include <algorithm>
#include <cmath>

#include "instructions/lanewise.h"

namespace emulator {
namespace {

Rounding rounding_named(std::string_view name) {
  if (name == "rna") return Rounding::kNearestAway;
  if (name.starts_with("rz")) return Rounding::kTowardZero;
  if (name.starts_with("rm")) return Rounding::kDown;
  return name.starts_with("rp") ? Rounding::kUp : Rounding::kNearestEven;
}

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::kTowardZero: return std::trunc(value);
    case Rounding::kDown: return std::floor(value);
    case Rounding::kUp: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

__int128 value_of(const Type& type, uint64_t code) {
  return type.is_signed() ? __int128{static_cast<int64_t>(type.extend(code))} : __int128{type.extend(code)};
}

uint64_t saturate(const Type& type, __int128 value) {
  const __int128 limit = __int128{1} << (type.bits - type.is_signed());
  return std::clamp(value, type.is_signed() ? -limit : 0, limit - 1);
}

// Keeps 53 bits, the last of them set if any were dropped, so that rounding again is as good as rounding
// once.
double to_sticky_double(__int128 value) {
  const uint64_t magnitude = value < 0 ? -value : value;
  const int dropped = std::max(int(std::bit_width(magnitude)) - 53, 0);
  const uint64_t kept = magnitude >> dropped;
  return std::ldexp(kept | (kept << dropped != magnitude), dropped) * (value < 0 ? -1 : 1);
}

void decode_integer_to_integer(Decoder& decoder, const Type& to, const Type& from) {
  if (decoder.accept("sat")) {
    return decode_lanewise(decoder, [=](uint64_t a) { return saturate(to, value_of(from, a)); }, to, from);
  }
  decode_lanewise(decoder, [=](uint64_t a) { return to.extend(from.extend(a)); }, to, from);
}

void decode_integer_to_float(Decoder& decoder, const Type& to, const Type& from) {
  const Rounding rounding = rounding_named(decoder.expect_any({"rn", "rz", "rm", "rp"}));
  if (to.bits == 64 && from.bits == 64 && rounding != Rounding::kNearestEven) {
    decoder.reject("only .rn is emulated from 64-bit integers to .f64");
  }
  const auto convert = [=](uint64_t a) {
    const __int128 value = value_of(from, a);
    return to.format->encode(to.bits == 64 ? static_cast<double>(value) : to_sticky_double(value), rounding);
  };
  decode_lanewise(decoder, convert, to, from);
}

void decode_float_to_integer(Decoder& decoder, const Type& to, const Type& from) {
  const Rounding rounding = rounding_named(decoder.expect_any({"rni", "rzi", "rmi", "rpi"}));
  const bool flushes = from.format == &kF32 && decoder.accept("ftz");
  decoder.accept("sat");  // it saturates anyway
  const auto convert = [=](uint64_t a) -> uint64_t {
    const double value = round_to_integer(from.format->decode(flushes ? kF32.flush(a) : a), rounding);
    if (std::isnan(value)) {
      return from.bits == 64 || to.bits == 64 ? to.extend(uint64_t{1} << (to.bits - 1)) : 0;
    }
    return saturate(to, static_cast<__int128>(std::clamp(value, -0x1p65, 0x1p65)));
  };
  decode_lanewise(decoder, convert, to, from);
}

// Of one element.
struct FloatConversion {
  const FloatFormat *to, *from;
  Rounding rounding = Rounding::kNearestEven;
  bool to_integer = false, flushes = false, to_unit_range = false, relu = false, stays_finite = false;

  bool operator==(const FloatConversion&) const = default;
  uint64_t operator()(uint64_t code) const {
    double value = from->decode(flushes && from == &kF32 ? kF32.flush(code) : code);
    if (to_integer) value = round_to_integer(value, rounding);
    if (to_unit_range) value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value <= 0) value = 0;
    code = to->encode(value, rounding, stays_finite);
    return flushes && to == &kF32 ? kF32.flush(code) : code;
  }
};

// The conversion that every epilogue ends with, in a form that can be vectorised.
uint64_t nearest_bf16(uint32_t code) {
  return (code & 0x7fffffff) > 0x7f800000 ? 0x7fff : (code + 0x7fff + (code >> 16 & 1)) >> 16;
}

void decode_float_to_float(Decoder& decoder, const Type& to, const Type& from) {
  FloatConversion convert{to.format, from.format};
  const bool has_fp8 = to.format->bits == 8 || from.format->bits == 8;
  if (has_fp8) decoder.require_sm(89);
  if (to.format == from.format) {
    const std::string_view rounding = decoder.accept_any({"rni", "rzi", "rmi", "rpi"});
    convert.to_integer = !rounding.empty();
    convert.rounding = rounding_named(rounding);
  } else if (has_fp8) {
    decoder.expect("rn");
  } else if (to.format == &kTf32) {
    convert.rounding = rounding_named(decoder.expect_any({"rna", "rn", "rz"}));
    if (convert.rounding != Rounding::kNearestAway) decoder.require_sm(90);
  } else if (to.format->bits < from.format->bits) {
    convert.rounding = rounding_named(decoder.expect_any({"rn", "rz", "rm", "rp"}));
  } else if (to.format->bits == from.format->bits) {
    convert.rounding = rounding_named(decoder.accept_any({"rn", "rz", "rm", "rp"}));
  }
  convert.flushes = decoder.accept("ftz");
  convert.to_unit_range = decoder.accept("sat");
  convert.relu = decoder.accept("relu");
  if (to.format->bits == 8 && !decoder.has("satfinite")) decoder.reject("fp8 results need .satfinite");
  convert.stays_finite = decoder.accept("satfinite");

  if (to.elements() == 2 && convert == FloatConversion{&kBf16, &kF32}) {
    const auto pack = [](uint64_t high, uint64_t low) {
      return nearest_bf16(high) << 16 | nearest_bf16(low);
    };
    return decode_lanewise(decoder, pack, to, from, from);
  }
  if (to.elements() == 1 && from.elements() == 1) return decode_lanewise(decoder, convert, to, from);
  const auto pack = [=](uint64_t high, uint64_t low) {
    return convert(high) << convert.to->bits | convert(low);
  };
  if (to.elements() == 2 && from.format == &kF32) return decode_lanewise(decoder, pack, to, from, from);
  if (to.elements() != from.elements() || !has_fp8) decoder.reject("there is no such conversion");
  decode_lanewise(decoder, [=](uint64_t pair) { return pack(pair >> convert.from->bits, pair); }, to, from);
}

void decode_cvt(Decoder& decoder) {
  const Type to = decoder.type({"u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64", "f16", "bf16", "f32",
                                "f64", "f16x2", "bf16x2", "tf32", "e4m3x2", "e5m2x2"});
  const Type from = decoder.type({"u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64", "f16", "bf16", "f32",
                                  "f64", "f16x2", "e4m3x2", "e5m2x2"});
  if (to.is_float() && from.is_float()) return decode_float_to_float(decoder, to, from);
  if (to.elements() != 1 || from.elements() != 1 || to.format == &kTf32) {
    decoder.reject("there is no such conversion");
  }
  if (to.is_float()) return decode_integer_to_float(decoder, to, from);
  if (from.is_float()) return decode_float_to_integer(decoder, to, from);
  decode_integer_to_integer(decoder, to, from);
}

}  // namespace

Forms convert_forms() { return {{"cvt", {decode_cvt}}}; }

}  // namespace emulator
