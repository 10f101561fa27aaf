// cp.async: each thread copies 16 bytes at a time from global to shared memory, past its registers and L1.
#pragma once

#include "include/l2.cuh"
#include "include/operand_layout.cuh"

namespace tw {

// Unless `mask` has that bit, it reads nothing and writes zeros. Tested here, the bits of one mask become
// several predicates in a single instruction.
__device__ inline void cp_async(uint32_t to, const uint8_t* from, uint32_t mask, int bit) {
  asm volatile(
      "{\n"
      "  .reg .b32 inside;\n"
      "  .reg .pred outside;\n"
      "  and.b32 inside, %2, %3;\n"
      "  setp.eq.u32 outside, inside, 0;\n"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, outside;\n"
      "}" ::"r"(to),
      "l"(from), "r"(mask), "r"(1u << bit)
      : "memory");
}

// From sm_90 on, the policy is left out. There ptxas, until CUDA 13.4, can encode such a copy with a register
// that it never set, which traps as an illegal instruction.
__device__ inline void cp_async(uint32_t to, const uint8_t* from, uint32_t mask, int bit, L2Policy policy) {
#if __CUDA_ARCH__ >= 900
  cp_async(to, from, mask, bit);
#else
  asm volatile(
      "{\n"
      "  .reg .b32 inside;\n"
      "  .reg .pred outside;\n"
      "  and.b32 inside, %2, %3;\n"
      "  setp.eq.u32 outside, inside, 0;\n"
      "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, outside, %4;\n"
      "}" ::"r"(to),
      "l"(from), "r"(mask), "r"(1u << bit), "l"(policy.bits)
      : "memory");
#endif
}

// With constant offsets. Unless `index` is less than `end`, it leaves shared memory as it is, or with
// kZeroFill writes zeros.
template <bool kZeroFill, int kTo = 0, int kFrom = 0>
__device__ void cp_async_below(uint32_t to, const uint8_t* from, int index, int end) {
  if constexpr (kZeroFill) {
    asm volatile(
        "{ .reg .pred outside; setp.ge.s32 outside, %2, %3;\n"
        "  cp.async.cg.shared.global.L2::128B [%0+%4], [%1+%5], 16, outside; }" ::"r"(to),
        "l"(from), "r"(index), "r"(end), "n"(kTo), "n"(kFrom)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred inside; setp.lt.s32 inside, %2, %3;\n"
        "  @inside cp.async.cg.shared.global.L2::128B [%0+%4], [%1+%5], 16; }" ::"r"(to),
        "l"(from), "r"(index), "r"(end), "n"(kTo), "n"(kFrom)
        : "memory");
  }
}

// Reads the first `bytes` of a chunk, and writes zeros for the rest.
__device__ inline void cp_async_zfill(uint32_t to, const uint8_t* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// Four bytes, which can be copied only through L1. Unless they exist, it reads nothing and writes zeros.
__device__ inline void cp_async_word(uint32_t to, const uint8_t* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(exists ? 4 : 0)
               : "memory");
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Arrives at an mbarrier once all of this thread's copies so far have landed. The thread does not wait. The
// barrier's count must include this arrival.
__device__ inline void cp_async_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns once all but this thread's last kPending groups have landed.
template <int kPending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace tw
