// What every kernel needs. No CUDA header is included, so nvcc and NVRTC compile the same text.
#pragma once

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long;
using int64_t = long;

// NVRTC has no offsetof.
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)

namespace tw {

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
// Every kind of MMA gives a warp its results as fragments of 16 rows.
constexpr int kFragmentRows = 16;

// Read from its special register, it is kept in one of ours; from threadIdx, ptxas recomputes it in loops.
__device__ inline uint32_t lane_index() {
  uint32_t lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// The shuffle tells ptxas that all lanes agree, so what is derived from it stays in uniform registers.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0); }

// True in one lane of the warp, the same one each time.
__device__ inline bool elect_one() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
#else
  return lane_index() == 0;
#endif
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Swizzles act on absolute addresses and repeat every 1024 bytes, so nothing may come before this.
template <class Shared>
__device__ Shared& dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// Programmatic dependent launch (PDL): a kernel may start while the one before it on the stream still runs.
// It may touch no global memory until this returns.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this, the next kernel on the stream may start its prologue.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The GPU has no integer divider, so the host supplies a reciprocal. Exact for dividends under 2^31.
struct FastDivmod {
  uint32_t value, multiplier, shift;

  struct Result {
    int quotient, remainder;
  };

  __device__ Result divide(uint32_t dividend) const {
    const uint32_t quotient = (__umulhi(dividend, multiplier) + dividend) >> shift;
    return {static_cast<int>(quotient), static_cast<int>(dividend - quotient * value)};
  }
};

}  // namespace tw
