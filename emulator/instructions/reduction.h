#pragma once

#include <functional>
#include <string_view>

#include "ptx/type.h"

namespace emulator {

// How atom, red and redux fold an operand into a value.
using Reduction = std::function<uint64_t(uint64_t old, uint64_t operand)>;

// `name` is the instruction's modifier: add, min, exch and so on.
Reduction reduction_named(std::string_view name, const Type& type);

}  // namespace emulator
