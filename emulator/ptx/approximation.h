#pragma once

#include <cstdint>

#include "ptx/float_format.h"

namespace emulator {

// How far the result of an `.approx` instruction may lie from the exact value. The manual states it in one of
// these three ways, and the other two are then zero.
struct ErrorBound {
  int ulps = 0;  // from the correctly rounded result
  double relative = 0, absolute = 0;
};

// The value of `format` that lies farthest above or below `exact`, and within the bound.
double worst_result(const FloatFormat& format, double exact, const ErrorBound& bound, bool upward);

}  // namespace emulator
