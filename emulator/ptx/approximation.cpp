#include "ptx/approximation.h"

#include <algorithm>
#include <cmath>

namespace emulator {

double worst_result(const FloatFormat& format, double exact, const ErrorBound& bound, bool upward) {
  const uint64_t nearest = format.encode(exact);
  const double rounded = format.decode(nearest);
  if (!std::isfinite(rounded)) return rounded;

  if (bound.ulps != 0) {
    // The codes of one sign are in the order of their magnitudes.
    const uint64_t sign = nearest & format.sign_bit();
    const int64_t magnitude = int64_t(nearest ^ sign) + (upward == (sign == 0) ? bound.ulps : -bound.ulps);
    return format.decode(sign | std::clamp<int64_t>(magnitude, 0, format.encode(INFINITY) - 1));
  }
  const double error = bound.absolute + bound.relative * std::abs(exact);
  const Rounding inward = upward ? Rounding::kDown : Rounding::kUp;
  const double farthest = format.decode(format.encode(upward ? exact + error : exact - error, inward));
  // Among subnormals, rounding alone may be more than the bound.
  return upward ? std::max(farthest, rounded) : std::min(farthest, rounded);
}

}  // namespace emulator
