// Comparison and selection.
#include <cmath>

#include "instructions/lanewise.h"

namespace emulator {
namespace {

// A comparison is the set of outcomes for which it holds.
enum Outcome : unsigned { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

unsigned decode_comparison(Decoder& decoder, const Type& type) {
  static const std::map<std::string_view, unsigned> outcomes = {
      {"eq", kEqual},   {"ne", kLess | kGreater},  {"lt", kLess}, {"le", kLess | kEqual},
      {"gt", kGreater}, {"ge", kGreater | kEqual}, {"lo", kLess}, {"ls", kLess | kEqual},
      {"hi", kGreater}, {"hs", kGreater | kEqual},
  };
  if (type.kind == Type::Kind::kBits) return outcomes.at(decoder.expect_any({"eq", "ne"}));
  if (type.is_float()) {
    if (decoder.accept("num")) return kLess | kEqual | kGreater;
    if (decoder.accept("nan")) return kUnordered;
    const std::string_view name = decoder.accept_any({"equ", "neu", "ltu", "leu", "gtu", "geu"});
    if (!name.empty()) return outcomes.at(name.substr(0, 2)) | kUnordered;
  } else if (!type.is_signed()) {
    const std::string_view name = decoder.accept_any({"lo", "ls", "hi", "hs"});
    if (!name.empty()) return outcomes.at(name);
  }
  return outcomes.at(decoder.expect_any({"eq", "ne", "lt", "le", "gt", "ge"}));
}

Outcome compare(const Type& type, bool flushes, uint64_t a, uint64_t b) {
  if (!type.is_float()) return type.less(a, b) ? kLess : type.less(b, a) ? kGreater : kEqual;
  const double x = type.format->decode(flushes ? type.format->flush(a) : a);
  const double y = type.format->decode(flushes ? type.format->flush(b) : b);
  return x < y ? kLess : x > y ? kGreater : x == y ? kEqual : kUnordered;
}

// The lanes whose integers compare with one of the outcomes wanted.
LaneMask compare_integers(const Type& type, unsigned wanted, const Register& a, const Register& b) {
  const uint64_t bias = type.is_signed() ? 0 : uint64_t{1} << 63;
  const int unused_bits = 64 - type.bits;
  uint64_t less = 0, greater = 0;
  for (uint64_t lane = 0; lane < kWarpSize; ++lane) {
    const int64_t x = a[lane] << unused_bits ^ bias, y = b[lane] << unused_bits ^ bias;
    less |= uint64_t{x < y} << lane;
    greater |= uint64_t{x > y} << lane;
  }
  return (wanted & kLess ? less : 0) | (wanted & kGreater ? greater : 0) |
         (wanted & kEqual ? ~(less | greater) : 0);
}

Type compared_type(Decoder& decoder) {
  return decoder.type({"b16", "b32", "b64", "u16", "u32", "u64", "s16", "s32", "s64", "f16", "f16x2", "bf16",
                       "bf16x2", "f32", "f64"});
}

// The result is 1.0 in a floating-point type and all ones in an integer type, for each element.
void decode_set(Decoder& decoder) {
  const Type result = decoder.type({"u16", "s16", "u32", "s32", "f16", "f16x2", "bf16", "bf16x2", "f32"});
  const Type type = compared_type(decoder);
  if (result.is_float() && result.elements() != type.elements()) {
    decoder.reject("there is no such comparison");
  }
  const unsigned wanted = decode_comparison(decoder, type);
  const bool flushes = type.is_float() && decoder.accept("ftz");
  const int width = result.bits / type.elements();
  const uint64_t truth = result.is_float() ? result.format->encode(1) : (uint64_t{1} << width) - 1;
  const auto test = [=](uint64_t a, uint64_t b) {
    const auto holds = [&](int shift) {
      return (compare(type, flushes, a >> shift, b >> shift) & wanted) != 0;
    };
    return holds(0) * truth | (type.elements() == 2 && holds(16)) * truth << width;
  };
  decode_lanewise(decoder, test, result, type, type);
}

void decode_testp(Decoder& decoder) {
  const std::string_view name = decoder.expect_any({"finite", "infinite", "number", "notanumber"});
  const Type type = decoder.type({"f32", "f64"});
  const bool if_finite = name == "finite" || name == "number", if_nan = name == "notanumber";
  const bool if_infinite = name == "infinite" || name == "number";
  const auto test = [=](uint64_t a) {
    const double value = type.format->decode(a);
    return std::isnan(value) ? if_nan : std::isinf(value) ? if_infinite : if_finite;
  };
  decode_lanewise(decoder, test, kPredicate, type);
}

void decode_setp(Decoder& decoder) {
  const Type type = compared_type(decoder);
  if (type.elements() != 1) decoder.reject("packed comparisons into predicates are not emulated");
  if (type.format == &kBf16) decoder.require_sm(90);
  const unsigned wanted = decode_comparison(decoder, type);
  const bool flushes = type.is_float() && decoder.accept("ftz");
  const std::string_view logic = decoder.accept_any({"and", "or", "xor"});
  const auto [result, complement] = decoder.destination_and_predicate(kPredicate);
  const Slot a = decoder.source(type), b = decoder.source(type);
  const std::optional<Predicate> other = logic.empty() ? std::nullopt : std::optional(decoder.predicate());
  const auto combine = [is_and = logic == "and", is_or = logic == "or"](LaneMask x, LaneMask y) {
    return is_and ? x & y : is_or ? x | y : x ^ y;
  };

  decoder.emit([=, result = result, complement = complement](Warp& warp, LaneMask lanes) {
    LaneMask holds = type.is_float() ? 0 : compare_integers(type, wanted, warp[a], warp[b]);
    for (const int lane : Lanes{type.is_float() ? lanes : 0}) {
      holds |= LaneMask{(compare(type, flushes, warp[a][lane], warp[b][lane]) & wanted) != 0} << lane;
    }
    const LaneMask others = other ? warp.lanes_where(*other) : 0;
    warp.set_predicate(result, lanes, combine(holds, others));
    if (complement != kSink) warp.set_predicate(complement, lanes, combine(~holds, others));
  });
}

void decode_selp(Decoder& decoder) {
  const Type type =
      decoder.type({"b16", "b32", "b64", "u16", "u32", "u64", "s16", "s32", "s64", "f32", "f64"});
  const auto select = [](uint64_t a, uint64_t b, uint64_t condition) { return condition & 1 ? a : b; };
  decode_lanewise(decoder, select, type, type, type, kPredicate);
}

}  // namespace

Forms compare_forms() {
  return {{"set", {decode_set}}, {"testp", {decode_testp}}, {"setp", {decode_setp}}, {"selp", {decode_selp}}};
}

}  // namespace emulator
