// Fills the stages of mma_sync_mainloop.cuh through registers. It takes any strides and any alignment.
#pragma once

#include "gemm/loader/global_operand.cuh"
#include "gemm/mma_sync_mainloop.cuh"
#include "include/operand_layout.cuh"
#include "include/shared_access.cuh"

namespace tw {

// One thread's share of an operand's tiles: chunks that run along K, whichever way the operand lies.
template <class Operand, int kThreads>
class RegisterTileCopy {
  using Layout = OperandLayout<Operand>;
  static constexpr int kPassRows = kThreads / Layout::kAtomChunks, kPasses = Operand::kRows / kPassRows;
  static_assert(Operand::kKMajor && Operand::kAtoms == 1);
  static_assert(Operand::kRows % kPassRows == 0 && kPassRows % 8 == 0);

 public:
  __device__ void begin(const GlobalOperand& tile) {
    // Neighbouring threads go along the axis on which elements are neighbours.
    const bool along_k = tile.k_bytes == Layout::kElementBytes;
    const int row = along_k ? threadIdx.x / Layout::kAtomChunks : threadIdx.x % kPassRows;
    const int chunk = along_k ? threadIdx.x % Layout::kAtomChunks : threadIdx.x / kPassRows;
    own_ = tile.from(row, chunk * Layout::kChunkElements);
    target_ = Layout::stored(row, chunk * Layout::kChunkElements);
    aligned_ = along_k && (reinterpret_cast<uint64_t>(tile.corner) | tile.mn_bytes) % kChunkBytes == 0;
  }

  __device__ void load() {
    // Otherwise the compiler keeps every multiple of the strides in registers, and the largest tile spills.
    if constexpr (kPasses * Layout::kChunkElements >= 32 && Layout::kElementBytes == 2) {
      asm volatile("" : "+l"(own_.k_bytes), "+l"(own_.mn_bytes));
    }
    if (aligned_ && (own_.k_left >= Layout::kChunkElements || own_.k_left <= 0)) {
      load_rows<true>();
    } else {
      load_rows<false>();
    }
    own_ = own_.from(0, Operand::kCols);
  }

  __device__ void store(uint32_t tile) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      store_shared(tile + target_ + Operand::offset(pass * kPassRows, 0), chunks_[pass]);
    }
  }

 private:
  template <bool kWholeChunks>
  __device__ void load_rows() {
    const uint8_t* source = own_.corner;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, source += kPassRows * own_.mn_bytes) {
      const int left = pass * kPassRows < own_.mn_left ? own_.k_left : 0;
      if constexpr (kWholeChunks) {
        chunks_[pass] = left > 0 ? *reinterpret_cast<const uint4*>(source) : uint4{};
      } else {
        chunks_[pass] = gather(source, left);
      }
    }
  }

  __device__ uint4 gather(const uint8_t* source, int left) const {
    constexpr int kWordElements = Layout::kChunkElements / 4;
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < Layout::kChunkElements; ++i, source += own_.k_bytes) {
      words[i / kWordElements] |= read_element(source, i, left) << (i % kWordElements * 32 / kWordElements);
    }
    return {words[0], words[1], words[2], words[3]};
  }

  // 0 unless index < left. A predicate lets all of a tile's loads be in flight at once; a branch would not.
  static __device__ uint32_t read_element(const uint8_t* source, int index, int left) {
    uint32_t bits = 0;
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.u%4 %0, [%1]; }"
                 : "+r"(bits)
                 : "l"(source), "r"(index), "r"(left), "n"(8 * Layout::kElementBytes));
    return bits;
  }

  GlobalOperand own_;
  uint32_t target_;
  bool aligned_;
  uint4 chunks_[kPasses];
};

template <class Args, class Stage, int kStages, int kThreads>
class RegisterLoader : public MultistageLoader<Stage, kStages> {
 public:
  __device__ explicit RegisterLoader(const Args& args) : args_(args) {}

  __device__ void begin(const Work& work) {
    a_.begin(global_a<Stage::kTileK>(args_, work));
    b_.begin(global_b<Stage::kTileK>(args_, work));
  }

  // All at once, so that the loads have the whole k-block in which to arrive.
  __device__ void fetch(uint32_t, int part, int) {
    if (part != 0) return;
    a_.load();
    b_.load();
  }

  __device__ void commit(uint32_t stage) {
    a_.store(stage);
    b_.store(stage + sizeof(Stage::a));
  }

 private:
  const Args& args_;
  RegisterTileCopy<typename Stage::A, kThreads> a_;
  RegisterTileCopy<typename Stage::B, kThreads> b_;
};

}  // namespace tw
