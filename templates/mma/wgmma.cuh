// Hopper's warpgroup MMA: descriptors, fences and waits. The instruction itself is in wgmma.j2.
#pragma once

#include "include/tile.cuh"

namespace tw {

constexpr int kWgmmaM = 64;

constexpr uint32_t kDescriptorUnit = 16;

// In a cluster the high bits of a shared address hold the block's rank, and must go.
__device__ inline uint32_t descriptor_start(const void* shared) {
  return shared_address(shared) % (1 << 18) / kDescriptorUnit;
}

// Tells wgmma where an operand lies in shared memory. It is built once a stage; the start address is its
// lowest field, so moving within the stage is an addition.
template <class Operand>
class MatrixDescriptor {
 public:
  // The operand that lies `bytes` past a descriptor_start.
  __device__ MatrixDescriptor(uint32_t start, uint32_t bytes) {
    const uint32_t low = start + (bytes / kDescriptorUnit + (kLeadingBytes / kDescriptorUnit << 16));
    constexpr uint32_t kHigh = kStrideBytes / kDescriptorUnit | kSwizzleMode << 30;
    // If the compiler sees that the high word is constant, it loads it again before every wgmma.
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits_) : "r"(low), "n"(kHigh));
  }

  __device__ uint64_t at(int mn, int k) const { return bits_ + Operand::offset_of(mn, k) / kDescriptorUnit; }

 private:
  // From one atom to the next. A K-major instruction never leaves its atom, and ignores this.
  static constexpr uint32_t kLeadingBytes = Operand::kKMajor ? kDescriptorUnit : Operand::kAtomBytes;
  // From one group of eight rows to the next.
  static constexpr uint32_t kStrideBytes = 8 * Operand::kSwizzleBytes;
  static constexpr uint32_t kSwizzleMode = Operand::kSwizzleBytes == 128  ? 1
                                           : Operand::kSwizzleBytes == 64 ? 2
                                                                          : 3;

  uint64_t bits_;
};

// For a loop that is short of registers. Adding to a whole descriptor would cost a carry into its high word.
template <class Operand>
__device__ uint64_t descriptor_at(uint32_t start, int k) {
  return MatrixDescriptor<Operand>(start, Operand::offset_of(0, k)).at(0, 0);
}

// Orders the warp's own accesses to accumulators before the wgmma that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a wgmma's results to be ready at issue. This stops it from reading them any earlier than
// here, and emits nothing. Among nested loops nvcc would not unroll a range-for.
template <int kValues>
__device__ void fence_operand(float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// A warpgroup hands registers back to the block's pool, or waits to take more from it.
template <int kRegisters>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace tw
