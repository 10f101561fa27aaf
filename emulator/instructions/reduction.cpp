#include "instructions/reduction.h"

namespace emulator {
namespace {

Reduction float_addition(const Type& type) {
  return [type](uint64_t old, uint64_t operand) {
    const FloatFormat& format = *type.format;
    uint64_t sum = 0;
    for (int shift = 0; shift < type.bits; shift += format.bits) {
      sum |= format.encode(format.decode(old >> shift) + format.decode(operand >> shift)) << shift;
    }
    return sum;
  };
}

}  // namespace

Reduction reduction_named(std::string_view name, const Type& type) {
  if (name == "add") return type.is_float() ? float_addition(type) : std::plus<uint64_t>();
  if (name == "and") return std::bit_and<uint64_t>();
  if (name == "or") return std::bit_or<uint64_t>();
  if (name == "xor") return std::bit_xor<uint64_t>();
  if (name == "min") return [type](uint64_t old, uint64_t b) { return type.less(b, old) ? b : old; };
  if (name == "max") return [type](uint64_t old, uint64_t b) { return type.less(old, b) ? b : old; };
  if (name == "inc") return [type](uint64_t old, uint64_t b) { return type.less(old, b) ? old + 1 : 0; };
  if (name == "dec") {
    return [type](uint64_t old, uint64_t b) { return old == 0 || type.less(b, old) ? b : old - 1; };
  }
  return [](uint64_t, uint64_t operand) { return operand; };
}

}  // namespace emulator
