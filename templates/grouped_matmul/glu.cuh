// The gated linear unit that ends the first matmul of a layer of experts.
#pragma once

#include "gemm/epilogue/activation.cuh"

namespace tw {

__device__ inline float swiglu(float gate, float up) { return __fmul_rn(silu(gate), up); }

// All the others share one formula, since an epilogue holds a copy for each value in a thread's registers.
// With SwiGLU's coefficients it rounds just as swiglu() does. `unit` is a GluArguments.
template <class Glu>
__device__ float glu(const Glu& unit, float gate, float up) {
  gate = min_or_nan(gate, unit.limit);
  up = max_or_nan(min_or_nan(up, unit.limit), -unit.limit);
  const float exponent = gate * fmaf(gate * unit.cubic, gate, unit.linear);
  return __fmul_rn(times_sigmoid(gate, exponent), up + unit.up_offset);
}

}  // namespace tw
