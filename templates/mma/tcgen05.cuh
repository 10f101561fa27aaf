// Blackwell's tensor cores and their tensor memory (TMEM): allocation, descriptors, fences and waits. The
// instructions that name a type or many registers are in tcgen05.j2.
#pragma once

#include "include/barrier.cuh"
#include "include/tile.cuh"
#include "mma/wgmma.cuh"

namespace tw {

// TMEM has 128 lanes of 512 columns of 32 bits. An address holds the lane above the column.
constexpr int kTmemLanes = 128, kTmemColumns = 512;

__device__ constexpr uint32_t tmem_offset(uint32_t lane, uint32_t column) { return (lane << 16) + column; }

// A warp reaches only the 32 lanes from this one on.
__device__ inline uint32_t first_tmem_lane(uint32_t warp) { return warp % kWarpgroupWarps * kWarpThreads; }

// The blocks that multiply together: one, or for 2-CTA MMAs the two of a cluster. Each of those holds its own
// rows of A and of the accumulator, and half of B. Only the first, the leader, issues MMAs.
template <int kBlocks_>
struct CtaGroup {
  static constexpr int kBlocks = kBlocks_;

  static __device__ int rank() { return kBlocks == 1 ? 0 : cluster_rank(); }
  static __device__ bool leads() { return rank() == 0; }

  // By one whole warp of each block, once. It waits while other blocks on the SM hold the columns.
  template <int kColumns>
  static __device__ void allocate(uint32_t& address) {
    static_assert(kColumns >= 32 && kColumns <= kTmemColumns && (kColumns & (kColumns - 1)) == 0);
    asm volatile("tcgen05.alloc.cta_group::%0.sync.aligned.shared::cta.b32 [%1], %2;" ::"n"(kBlocks),
                 "r"(shared_address(&address)), "n"(kColumns)
                 : "memory");
    asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kBlocks));
  }

  // By one whole warp of each block, after every access to the columns in either block.
  template <int kColumns>
  static __device__ void deallocate(uint32_t address) {
    asm volatile("tcgen05.dealloc.cta_group::%0.sync.aligned.b32 %1, %2;" ::"n"(kBlocks), "r"(address),
                 "n"(kColumns)
                 : "memory");
  }

  // Arrives at the barrier in every block of the group, once all of this thread's MMAs so far have ended.
  static __device__ void commit(Barrier& done) {
    if constexpr (kBlocks == 1) {
      asm volatile(
          "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(done.address())
          : "memory");
    } else {
      asm volatile(
          "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
          " [%0], %1;" ::"r"(done.address()),
          "h"(uint16_t{0b11})
          : "memory");
    }
  }
};

// Barriers do not order accesses to TMEM by themselves. A thread runs the first between its own accesses and
// the arrival that hands the columns over, and the second between its wait and its accesses.
__device__ inline void tmem_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ inline void tmem_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// A whole warp moves 32 lanes, one to a thread. tcgen05.j2 defines these for the sizes that a kernel uses.
template <class Word, int kColumns>
__device__ void tmem_load_rows(Word (&row)[kColumns], uint32_t address);

template <class Word, int kColumns>
__device__ void tmem_store_rows(uint32_t address, const Word (&row)[kColumns]);

// A whole warp loads 16 lanes of 2 x kValues columns, spread over its threads as mma.sync and wgmma leave
// them.
template <int kValues>
__device__ void tmem_load_fragment(float (&fragment)[kValues], uint32_t address);

// Loads and stores only start. These wait for all of the warp's so far.
__device__ inline void tmem_wait_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }

__device__ inline void tmem_wait_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Tells an MMA where an operand lies in shared memory, which with 2-CTA is the same place in both blocks.
template <class Operand>
class OperandDescriptor {
 public:
  // The operand that lies `bytes` past a descriptor_start.
  __device__ OperandDescriptor(uint32_t start, uint32_t bytes) {
    const uint32_t low = start + (bytes / kDescriptorUnit + (kLeadingBytes / kDescriptorUnit << 16));
    // Hidden from the compiler, the constant high word is moved along by each 64-bit addition, not set again.
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits_) : "r"(low), "n"(kHigh));
  }

  // The start address is the lowest field, and moving within shared memory never carries out of it.
  __device__ uint64_t at(int mn, int k) const { return bits_ + Operand::offset_of(mn, k) / kDescriptorUnit; }

 private:
  // 32-bit elements are transposed only from a swizzle of 32-byte units, which repeats every four rows.
  static constexpr bool kWideUnits = !Operand::kKMajor && sizeof(typename Operand::Element) == 4;
  static_assert(!kWideUnits || Operand::kSwizzleBytes == 128);

  // Between atoms, and between repeats of the swizzle.
  static constexpr uint32_t kLeadingBytes = Operand::kKMajor ? kDescriptorUnit : Operand::kAtomBytes;
  static constexpr uint32_t kStrideBytes = (kWideUnits ? 4 : 8) * Operand::kSwizzleBytes;
  static constexpr uint32_t kSwizzleMode = kWideUnits                      ? 1
                                           : Operand::kSwizzleBytes == 128 ? 2
                                           : Operand::kSwizzleBytes == 64  ? 4
                                                                           : 6;
  static constexpr uint32_t kVersion = 1;
  static constexpr uint32_t kHigh = kStrideBytes / kDescriptorUnit | kVersion << 14 | kSwizzleMode << 29;

  uint64_t bits_;
};

// Tells an MMA its shape and types. `format` numbers the operands' type within the instruction's kind.
__device__ constexpr uint32_t instruction_descriptor(uint32_t m, uint32_t n, uint32_t format, Major a,
                                                     Major b) {
  constexpr uint32_t kFloat32Accumulator = 1;
  return kFloat32Accumulator << 4 | format << 7 | format << 10 | (a == Major::kMN) << 15 |
         (b == Major::kMN) << 16 | n / 8 << 17 | m / 16 << 24;
}

}  // namespace tw
