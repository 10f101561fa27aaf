// Copies a tile of x by cp.async from wherever its rows are, so that they are never packed.
#pragma once

#include "grouped_matmul/rows.cuh"
#include "include/cp_async.cuh"

namespace tw {

// One thread's share. Neighbouring threads take a row, so each cache line is asked for once.
template <class Operand, int kThreads>
class RowGather {
  using Layout = OperandLayout<Operand>;
  static constexpr int kPassRows = kThreads / Layout::kAtomChunks;
  static_assert(Operand::kKMajor && Operand::kAtoms == 1);
  static_assert(Operand::kRows % kPassRows == 0 && kPassRows % 8 == 0);

 public:
  static constexpr int kCopies = Operand::kRows / kPassRows;
  static_assert(kCopies < 32);

  template <class Args>
  __device__ void begin(const Args& args, const Work& work) {
    k_left_ = args.k - col();
    const int passes = min((rows_of(work) - row() + kPassRows - 1) / kPassRows, kCopies);
    inside_ = (1u << passes) - 1;
    const TileRows rows(args, work, args.loader.x.by_slot);
#pragma unroll
    for (int pass = 0; pass < kCopies; ++pass) {
      sources_[pass] =
          row_address(args.loader.x, rows.index(row() + pass * kPassRows)) + col() * Layout::kElementBytes;
    }
  }

  // Called for each pass in turn, k-block after k-block. What lies past the expert's rows, or past K, is
  // zeros.
  __device__ void copy(uint32_t tile, int pass) {
    cp_async(tile + target_ + Operand::offset(pass * kPassRows, 0), sources_[pass], k_left_ > 0 ? inside_ : 0,
             pass);
    sources_[pass] += Operand::kCols * Layout::kElementBytes;
    if (pass == kCopies - 1) k_left_ -= Operand::kCols;
  }

 private:
  static __device__ int row() { return threadIdx.x / Layout::kAtomChunks; }
  static __device__ int col() { return threadIdx.x % Layout::kAtomChunks * Layout::kChunkElements; }

  const uint32_t target_ = Layout::stored(row(), col());
  const uint8_t* sources_[kCopies];
  int k_left_;
  uint32_t inside_;  // a bit for each pass whose row is the expert's
};

}  // namespace tw
