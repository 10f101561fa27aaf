// cp.async: each thread copies 16 bytes at a time from global to shared memory, past its registers and L1.
#pragma once

#include "include/global_operand.cuh"
#include "include/operand_layout.cuh"

// Unless `inside`, it reads nothing and writes zeros.
__device__ inline void copy_chunk(uint32_t to, const uint8_t* from, bool inside) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(inside ? kChunkBytes : 0)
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
  static_assert(Operand::kRows % kPassRows == 0 && Operand::kCols % kPassCols == 0 && kPassRows % 8 == 0);

 public:
  static constexpr int kCopies = Operand::kRows / kPassRows * kAcross;

  __device__ void begin(const GlobalOperand& tile) {
    const GlobalOperand own = Operand::kKMajor ? tile.from(row(), col()) : tile.from(col(), row());
    source_ = own.corner;
    pass_bytes_ = kPassRows * (Operand::kKMajor ? own.mn_bytes : own.k_bytes);
    rows_left_ = Operand::kKMajor ? own.mn_left : own.k_left;
    cols_left_ = Operand::kKMajor ? own.k_left : own.mn_left;
  }

  // Called for each index in turn. One pointer walks down the tile, and then on to the next step's.
  __device__ void copy(uint32_t tile, int index) {
    const int row = index / kAcross * kPassRows, col = index % kAcross * kPassCols;
    copy_chunk(tile + target_ + Operand::offset(row, col), source_ + col * Layout::kElementBytes,
               row < rows_left_ && col < cols_left_);
    if (index == kCopies - 1) {
      constexpr int kRowBytes = Operand::kCols * Layout::kElementBytes;
      advance(Operand::kKMajor ? kRowBytes - row / kPassRows * pass_bytes_ : pass_bytes_);
      (Operand::kKMajor ? cols_left_ : rows_left_) -= Operand::kExtentK;
    } else if (col + kPassCols == Operand::kCols) {
      advance(pass_bytes_);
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
  __device__ void advance(int64_t bytes) { asm("add.s64 %0, %0, %1;" : "+l"(source_) : "l"(bytes)); }

  const uint32_t target_ = Layout::stored(row(), col());
  const uint8_t* source_;
  int64_t pass_bytes_;
  int rows_left_, cols_left_;
};
