#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ptx/float_format.h"

namespace emulator {

// A PTX type. Registers are 64 bits wide and hold anything above their type's bits, so a reader cuts them.
struct Type {
  enum class Kind { kBits, kUnsigned, kSigned, kFloat, kPredicate };

  std::string_view name;
  Kind kind;
  int bits;
  const FloatFormat* format = nullptr;

  static std::optional<Type> named(std::string_view name);
  static Type integer(bool is_signed, int bits);

  int bytes() const { return bits / 8; }
  int elements() const { return format ? bits / format->bits : 1; }
  bool is_signed() const { return kind == Kind::kSigned; }
  bool is_float() const { return kind == Kind::kFloat; }
  bool is_predicate() const { return kind == Kind::kPredicate; }

  uint64_t truncate(uint64_t value) const { return value << (64 - bits) >> (64 - bits); }
  // Widens to 64 bits: by the sign for a signed type, else with zeros.
  uint64_t extend(uint64_t value) const {
    return is_signed() ? static_cast<int64_t>(value << (64 - bits)) >> (64 - bits) : truncate(value);
  }
  bool less(uint64_t a, uint64_t b) const {
    return is_signed() ? static_cast<int64_t>(extend(a)) < static_cast<int64_t>(extend(b))
                       : truncate(a) < truncate(b);
  }
};

inline constexpr Type kPredicate{"pred", Type::Kind::kPredicate, 1};
inline constexpr Type kB16{"b16", Type::Kind::kBits, 16};
inline constexpr Type kB32{"b32", Type::Kind::kBits, 32};
inline constexpr Type kB64{"b64", Type::Kind::kBits, 64};

}  // namespace emulator
