// Logic, shifts and bit fields.
#include <algorithm>

#include "instructions/lanewise.h"

namespace emulator {
namespace {

uint64_t low_ones(uint64_t count) { return count >= 64 ? UINT64_MAX : (uint64_t{1} << count) - 1; }

template <class Operation>
void decode_bitwise(Decoder& decoder) {
  const Type type = decoder.type({"pred", "b16", "b32", "b64"});
  decode_lanewise(decoder, Operation(), type, type, type);
}

void decode_not(Decoder& decoder) {
  const Type type = decoder.type({"pred", "b16", "b32", "b64"});
  decode_lanewise(decoder, std::bit_not<uint64_t>(), type, type);
}

void decode_lop3(Decoder& decoder) {
  const Type type = decoder.type({"b32"});
  const auto look_up = [](uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
    uint64_t result = 0;
    for (int row = 0; row < 8; ++row) {
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  };
  decode_lanewise(decoder, look_up, type, type, type, type, type);
}

void decode_shl(Decoder& decoder) {
  const Type type = decoder.type({"b16", "b32", "b64"});
  const auto shift = [](uint64_t a, uint32_t count) { return count < 64 ? a << count : 0; };
  decode_lanewise(decoder, shift, type, type, kB32);
}

void decode_shr(Decoder& decoder) {
  const Type type = decoder.type({"b16", "b32", "b64", "u16", "u32", "u64", "s16", "s32", "s64"});
  const auto shift = [type](uint64_t a, uint32_t count) -> uint64_t {
    if (type.is_signed()) return static_cast<int64_t>(type.extend(a)) >> std::min(count, 63u);
    return count < 64 ? type.truncate(a) >> count : 0;
  };
  decode_lanewise(decoder, shift, type, type, kB32);
}

void decode_shf(Decoder& decoder) {
  const bool left = decoder.expect_any({"l", "r"}) == "l";
  const bool clamps = decoder.expect_any({"clamp", "wrap"}) == "clamp";
  const Type type = decoder.type({"b32"});
  const auto shift = [=](uint32_t low, uint64_t high, uint32_t count) {
    const uint64_t pair = high << 32 | low;
    count = clamps ? std::min(count, 32u) : count % 32;
    return left ? pair << count >> 32 : pair >> count;
  };
  decode_lanewise(decoder, shift, type, type, type, type);
}

void decode_bfe(Decoder& decoder) {
  const Type type = decoder.type({"u32", "u64", "s32", "s64"});
  const auto extract = [type](uint64_t a, uint8_t position, uint8_t length) -> uint64_t {
    const int inside = std::clamp(type.bits - position, 0, int{length});
    const uint64_t field = inside == 0 ? 0 : a >> position & low_ones(inside);
    const bool negative =
        type.is_signed() && length != 0 && (a >> (std::min(position + length, type.bits) - 1) & 1);
    return negative ? field | ~low_ones(inside) : field;
  };
  decode_lanewise(decoder, extract, type, type, kB32, kB32);
}

void decode_bfi(Decoder& decoder) {
  const Type type = decoder.type({"b32", "b64"});
  const auto insert = [](uint64_t field, uint64_t base, uint8_t position, uint8_t length) {
    if (position >= 64) return base;
    const uint64_t mask = low_ones(length) << position;
    return (base & ~mask) | (field << position & mask);
  };
  decode_lanewise(decoder, insert, type, type, type, kB32, kB32);
}

void decode_prmt(Decoder& decoder) {
  const Type type = decoder.type({"b32"});
  const auto permute = [](uint32_t low, uint64_t high, uint64_t selectors) {
    uint64_t result = 0;
    for (int byte = 0; byte < 4; ++byte, selectors >>= 4) {
      const uint8_t picked = (high << 32 | low) >> 8 * (selectors & 7);
      result |= uint64_t(selectors & 8 ? (picked >> 7) * 0xff : picked) << 8 * byte;
    }
    return result;
  };
  decode_lanewise(decoder, permute, type, type, type, type);
}

void decode_popc(Decoder& decoder) {
  const Type type = decoder.type({"b32", "b64"});
  decode_lanewise(decoder, [type](uint64_t a) { return std::popcount(type.truncate(a)); }, kB32, type);
}

void decode_clz(Decoder& decoder) {
  const Type type = decoder.type({"b32", "b64"});
  decode_lanewise(
      decoder, [type](uint64_t a) { return type.bits - std::bit_width(type.truncate(a)); }, kB32, type);
}

void decode_bfind(Decoder& decoder) {
  const bool as_shift = decoder.accept("shiftamt");
  const Type type = decoder.type({"u32", "u64", "s32", "s64"});
  const auto find = [=](uint64_t a) {
    const int position = int(std::bit_width(type.truncate(type.less(a, 0) ? ~a : a))) - 1;
    return as_shift && position >= 0 ? type.bits - 1 - position : position;
  };
  decode_lanewise(decoder, find, kB32, type);
}

void decode_brev(Decoder& decoder) {
  const Type type = decoder.type({"b32", "b64"});
  const auto reverse = [type](uint64_t a) {
    uint64_t result = 0;
    for (int bit = 0; bit < type.bits; ++bit) result = result << 1 | (a >> bit & 1);
    return result;
  };
  decode_lanewise(decoder, reverse, type, type);
}

}  // namespace

Forms logic_forms() {
  return {{"and", {decode_bitwise<std::bit_and<uint64_t>>}},
          {"or", {decode_bitwise<std::bit_or<uint64_t>>}},
          {"xor", {decode_bitwise<std::bit_xor<uint64_t>>}},
          {"not", {decode_not}},
          {"lop3", {decode_lop3}},
          {"shl", {decode_shl}},
          {"shr", {decode_shr}},
          {"shf", {decode_shf}},
          {"bfe", {decode_bfe}},
          {"bfi", {decode_bfi}},
          {"prmt", {decode_prmt}},
          {"popc", {decode_popc}},
          {"clz", {decode_clz}},
          {"bfind", {decode_bfind}},
          {"brev", {decode_brev}}};
}

}  // namespace emulator
