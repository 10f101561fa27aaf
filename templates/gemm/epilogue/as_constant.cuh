// Registers cannot be indexed by a variable, so a rolled loop over accumulators needs a branch for each
// index.
#pragma once

namespace tw {

// Calls `use(index)`, where the compiler knows the index. One branch is taken whatever the index is.
// Otherwise ptxas would keep what the last call wrote alive all around the loop.
template <int kEnd, int kFirst = 0, class Use>
__device__ void as_constant(int index, Use use) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kMiddle == kFirst) {
    use(kFirst);
  } else if (index < kMiddle) {
    as_constant<kMiddle, kFirst>(index, use);
  } else {
    as_constant<kEnd, kMiddle>(index, use);
  }
}

}  // namespace tw
