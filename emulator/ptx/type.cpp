#include "ptx/type.h"

#include <string>

namespace emulator {
namespace {

using Kind = Type::Kind;

constexpr Type kTypes[] = {
    kPredicate,
    {"b8", Kind::kBits, 8},
    kB16,
    kB32,
    kB64,
    {"b128", Kind::kBits, 128},
    {"u8", Kind::kUnsigned, 8},
    {"u16", Kind::kUnsigned, 16},
    {"u32", Kind::kUnsigned, 32},
    {"u64", Kind::kUnsigned, 64},
    {"s8", Kind::kSigned, 8},
    {"s16", Kind::kSigned, 16},
    {"s32", Kind::kSigned, 32},
    {"s64", Kind::kSigned, 64},
    {"f16", Kind::kFloat, 16, &kF16},
    {"f16x2", Kind::kFloat, 32, &kF16},
    {"bf16", Kind::kFloat, 16, &kBf16},
    {"bf16x2", Kind::kFloat, 32, &kBf16},
    {"tf32", Kind::kFloat, 32, &kTf32},
    {"f32", Kind::kFloat, 32, &kF32},
    {"f32x2", Kind::kFloat, 64, &kF32},
    {"f64", Kind::kFloat, 64, &kF64},
    {"e4m3", Kind::kFloat, 8, &kE4m3},
    {"e4m3x2", Kind::kFloat, 16, &kE4m3},
    {"e5m2", Kind::kFloat, 8, &kE5m2},
    {"e5m2x2", Kind::kFloat, 16, &kE5m2},
};

}  // namespace

std::optional<Type> Type::named(std::string_view name) {
  for (const Type& type : kTypes) {
    if (type.name == name) return type;
  }
  return std::nullopt;
}

Type Type::integer(bool is_signed, int bits) {
  return named(std::string(1, is_signed ? 's' : 'u').append(std::to_string(bits))).value();
}

}  // namespace emulator
