// Integer arithmetic.
#include <algorithm>

#include "instructions/lanewise.h"

namespace emulator {
namespace {

using Wide = unsigned __int128;

Type integer_type(Decoder& decoder) { return decoder.type({"u16", "u32", "u64", "s16", "s32", "s64"}); }

void decode_add(Decoder& decoder) {
  const Type type = integer_type(decoder);
  if (decoder.mnemonic() == "sub") return decode_lanewise(decoder, std::minus<uint64_t>(), type, type, type);
  decode_lanewise(decoder, std::plus<uint64_t>(), type, type, type);
}

uint64_t high_product(const Type& type, uint64_t a, uint64_t b) {
  const auto widen = [&](uint64_t value) {
    return type.is_signed() ? Wide(static_cast<int64_t>(type.extend(value))) : Wide(type.extend(value));
  };
  return widen(a) * widen(b) >> type.bits;
}

// add.cc, sub.cc and mad.cc, and addc, subc and madc. The flag is a borrow for sub and a carry for the
// others.
void decode_with_carry(Decoder& decoder) {
  const bool subtracts = decoder.mnemonic().starts_with("sub"),
             multiplies = decoder.mnemonic().starts_with("mad");
  const bool is_high = multiplies && decoder.expect_any({"lo", "hi"}) == "hi";
  const Slot carry_in = decoder.mnemonic().ends_with('c') ? kCarry : decoder.constant(0);
  const Slot carry_out = decoder.accept("cc") ? kCarry : kSink;
  const Type type = decoder.type({"u32", "u64", "s32", "s64"});
  const Slot result = decoder.destination(type), a = decoder.source(type);
  const Slot factor = multiplies ? decoder.source(type) : decoder.constant(1), b = decoder.source(type);
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      const uint64_t product = is_high ? high_product(type, warp[a][lane], warp[factor][lane])
                                       : warp[a][lane] * warp[factor][lane];
      const Wide change = Wide{type.truncate(warp[b][lane])} + (warp[carry_in][lane] & 1);
      const Wide total = type.truncate(product) + (subtracts ? -change : change);
      warp[result][lane] = total;
      warp[carry_out][lane] = total >> type.bits;
    }
  });
}

bool sets_carry(const Decoder& decoder) { return decoder.has("cc"); }

// mul and mad
void decode_multiply(Decoder& decoder) {
  const std::string_view part = decoder.expect_any({"lo", "hi", "wide"});
  const Type type = integer_type(decoder);
  if (part == "wide" && type.bits == 64) decoder.reject(".wide takes 16 or 32 bits");
  const Type result_type = part == "wide" ? Type::integer(type.is_signed(), 2 * type.bits) : type;
  const Slot result = decoder.destination(result_type), a = decoder.source(type), b = decoder.source(type);
  const Slot addend = decoder.mnemonic() == "mad" ? decoder.source(result_type) : decoder.constant(0);

  const auto low = [type](uint64_t a, uint64_t b, uint64_t c) { return type.extend(a) * type.extend(b) + c; };
  const auto high = [type](uint64_t a, uint64_t b, uint64_t c) { return high_product(type, a, b) + c; };
  if (part == "hi") return emit_lanewise(decoder, high, result, a, b, addend);
  emit_lanewise(decoder, low, result, a, b, addend);
}

// div and rem. The manual leaves division by zero to the machine, which does not trap.
void decode_divide(Decoder& decoder) {
  const Type type = integer_type(decoder);
  const bool wants_remainder = decoder.mnemonic() == "rem";
  const auto divide = [=](uint64_t dividend, uint64_t divisor) -> uint64_t {
    const uint64_t a = type.extend(dividend), b = type.extend(divisor);
    if (b == 0) return UINT64_MAX;
    uint64_t quotient = a / b;
    if (type.is_signed()) quotient = b == UINT64_MAX ? -a : static_cast<int64_t>(a) / static_cast<int64_t>(b);
    return wants_remainder ? a - quotient * b : quotient;
  };
  decode_lanewise(decoder, divide, type, type, type);
}

// abs and neg
void decode_sign(Decoder& decoder) {
  const Type type = decoder.type({"s16", "s32", "s64"});
  const bool always = decoder.mnemonic() == "neg";
  decode_lanewise(decoder, [=](uint64_t a) { return always || type.less(a, 0) ? -a : a; }, type, type);
}

// min and max
void decode_extreme(Decoder& decoder) {
  const Type type = integer_type(decoder);
  const bool is_min = decoder.mnemonic() == "min";
  const auto pick = [=](uint64_t a, uint64_t b) { return type.less(a, b) == is_min ? a : b; };
  decode_lanewise(decoder, pick, type, type, type);
}

}  // namespace

Forms integer_forms() {
  return {{"add", {decode_add}},
          {"sub", {decode_add}},
          {"mul", {decode_multiply}},
          {"mad", {decode_multiply}},
          {"div", {decode_divide}},
          {"rem", {decode_divide}},
          {"abs", {decode_sign}},
          {"neg", {decode_sign}},
          {"min", {decode_extreme}},
          {"max", {decode_extreme}},
          {"addc", {decode_with_carry}},
          {"subc", {decode_with_carry}},
          {"madc", {decode_with_carry}},
          {"mad", {decode_with_carry, sets_carry}},
          {"add", {decode_with_carry, sets_carry}},
          {"sub", {decode_with_carry, sets_carry}}};
}

}  // namespace emulator
