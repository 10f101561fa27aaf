// cp.async: each thread copies 16 bytes at a time from global to shared memory, past its registers and L1.
#pragma once

#include "gemm/loader/global_operand.cuh"
#include "include/operand_layout.cuh"

// Unless `mask` has that bit, it reads nothing and writes zeros. Tested here, the bits of one mask become
// several predicates in a single instruction.
__device__ inline void copy_chunk(uint32_t to, const uint8_t* from, uint32_t mask, int bit) {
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

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but this thread's last kPending groups have landed.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// One thread's share of copying an operand's tiles, step after step. Neighbouring threads take a panel's
// row, so each cache line is asked for once. Rows must start and end on 16 bytes.
template <class Operand, int kThreads>
class AsyncTileCopy {
  using Layout = OperandLayout<Operand>;
  // What the block copies with one instruction: some rows of a panel, or all rows of several.
  static constexpr int kLines = kThreads / Layout::kPanelChunks;
  static constexpr int kPassRows = kLines < Operand::kRows ? kLines : Operand::kRows;
  static constexpr int kPassCols = kLines / kPassRows * Operand::kPanelCols;
  static constexpr int kAcross = Operand::kCols / kPassCols;
  static constexpr int kPassMN = Operand::kKMajor ? kPassRows : kPassCols;
  static_assert(Operand::kExtentMN / kPassMN <= 32);
  static_assert(Operand::kRows % kPassRows == 0 && Operand::kCols % kPassCols == 0 && kPassRows % 8 == 0);

 public:
  static constexpr int kCopies = Operand::kRows / kPassRows * kAcross;

  __device__ void begin(const GlobalOperand& tile) {
    const GlobalOperand own = Operand::kKMajor ? tile.from(row(), col()) : tile.from(col(), row());
    source_ = own.corner;
    pass_bytes_ = kPassRows * (Operand::kKMajor ? own.mn_bytes : own.k_bytes);
    k_left_ = own.k_left;
    const int passes = (own.mn_left + kPassMN - 1) / kPassMN;
    inside_ = passes <= 0 ? 0 : ~0u >> (32 - min(passes, 32));
  }

  // Called for each index in turn. A pointer walks down the tile.
  __device__ void copy(uint32_t tile, int index) {
    const int row = index / kAcross * kPassRows, col = index % kAcross * kPassCols;
    const int mn = Operand::kKMajor ? row : col, k = Operand::kKMajor ? col : row;
    if (col == 0) walker_ = row == 0 ? source_ : advanced(walker_, pass_bytes_);
    copy_chunk(tile + target_ + Operand::offset(row, col), walker_ + col * Layout::kElementBytes,
               k < k_left_ ? inside_ : 0, mn / kPassMN);
    if (index == kCopies - 1) {
      source_ = Operand::kKMajor ? source_ + Operand::kCols * Layout::kElementBytes
                                 : advanced(walker_, pass_bytes_);
      k_left_ -= Operand::kExtentK;
    }
  }

 private:
  static __device__ int line() { return threadIdx.x / Layout::kPanelChunks; }
  static __device__ int row() { return line() % kPassRows; }
  static __device__ int col() {
    return line() / kPassRows * Operand::kPanelCols +
           threadIdx.x % Layout::kPanelChunks * Layout::kChunkElements;
  }

  // Left to itself, the compiler multiplies out each row's offset anew.
  static __device__ const uint8_t* advanced(const uint8_t* pointer, int64_t bytes) {
    asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
    return pointer;
  }

  const uint32_t target_ = Layout::stored(row(), col());
  const uint8_t *source_, *walker_;
  int64_t pass_bytes_;
  int k_left_;
  uint32_t inside_;  // a bit for each pass along M or N that is within the matrix
};
