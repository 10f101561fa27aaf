#pragma once

#include "instructions/families.h"
#include "machine/warp.h"

namespace emulator {

// Emits `result = compute(sources...)` for each lane.
template <class Compute, class... Slots>
void emit_lanewise(Decoder& decoder, Compute compute, Slot result, Slots... sources) {
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    Register& out = warp[result];
    const auto run = [&](const auto&... in) {
      if (lanes != kAllLanes) {
        for (const int lane : Lanes{lanes}) out[lane] = compute(in[lane]...);
        return;
      }
      Register values;  // apart from the sources, so that the loop can be vectorised
      for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = compute(in[lane]...);
      out = values;
    };
    run(warp[sources]...);
  });
}

// Takes a destination and one source for each type, then emits as above.
template <class Compute, class... Types>
void decode_lanewise(Decoder& decoder, Compute compute, const Type& result_type,
                     const Types&... source_types) {
  const Slot result = decoder.destination(result_type);
  const std::array<Slot, sizeof...(Types)> sources{decoder.source(source_types)...};
  std::apply([&](auto... slots) { emit_lanewise(decoder, compute, result, slots...); }, sources);
}

inline bool has_float_type(const Decoder& decoder) {
  const std::optional<Type> type = decoder.peek_type();
  return type && type->is_float();
}

}  // namespace emulator
