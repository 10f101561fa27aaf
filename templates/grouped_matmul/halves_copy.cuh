// Copies both halves of a tile of weights by cp.async, with one pointer and one count of K between them.
#pragma once

#include "grouped_matmul/interleaved_halves.cuh"
#include "include/cp_async.cuh"

namespace tw {

// One thread's share: in each pass over the rows, the same chunk of either half.
template <class Half, int kThreads>
class HalvesCopy {
  using Layout = OperandLayout<Half>;
  static constexpr int kPassRows = kThreads / Layout::kAtomChunks, kPasses = Half::kRows / kPassRows;
  static_assert(Half::kAtoms == 1 && Half::kRows % kPassRows == 0 && kPassRows % 8 == 0);

 public:
  static constexpr int kCopies = 2 * kPasses;
  static_assert(kCopies <= 32);

  template <class Args>
  __device__ void begin(const Args& args, const Work& work) {
    const int mn = Half::kKMajor ? row() : col(), k = Half::kKMajor ? col() : row();
    const GlobalOperand own[] = {global_half<Half>(args, work, 0).from(mn, k),
                                 global_half<Half>(args, work, 1).from(mn, k)};
    source_ = own[0].corner;
    half_bytes_ = args.loader.weights.outer_bytes;
    pass_bytes_ = kPassRows * (Half::kKMajor ? args.loader.weights.row_bytes : args.loader.weights.col_bytes);
    k_left_ = own[0].k_left;
    if constexpr (Half::kKMajor) {
      inside_ = 0;
#pragma unroll
      for (int index = 0; index < kCopies; ++index) {
        inside_ |= uint32_t{index / 2 * kPassRows < own[index % 2].mn_left} << index;
      }
    } else {
      // One predicate serves both halves, if columns past the edge repeat the first half's. None is stored.
      if (own[0].mn_left <= 0) k_left_ = 0;
      if (own[1].mn_left <= 0) half_bytes_ = 0;
    }
  }

  // Called for each index in turn, k-block after k-block.
  __device__ void copy(uint32_t tile, int index) {
    const int half = index % 2, row = index / 2 * kPassRows;
    if (half == 0) walker_ = row == 0 ? source_ : advanced(walker_, pass_bytes_);
    const uint32_t target = tile + target_ + half * sizeof(Half) + Half::offset(row, 0);
    const uint8_t* const source = half == 0 ? walker_ : advanced(walker_, half_bytes_);
    if constexpr (Half::kKMajor) {
      cp_async(target, source, k_left_ > 0 ? inside_ : 0, index);
    } else {
      cp_async(target, source, row < k_left_, 0);
    }
    if (index == kCopies - 1) {
      source_ = Half::kKMajor ? source_ + Half::kSwizzleBytes : advanced(walker_, pass_bytes_);
      k_left_ -= Half::kExtentK;
    }
  }

 private:
  static __device__ int row() { return threadIdx.x / Layout::kAtomChunks; }
  static __device__ int col() { return threadIdx.x % Layout::kAtomChunks * Layout::kChunkElements; }

  // Left to itself, the compiler multiplies out each row's offset anew.
  static __device__ const uint8_t* advanced(const uint8_t* pointer, int64_t bytes) {
    asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
    return pointer;
  }

  const uint32_t target_ = Layout::stored(row(), col());
  const uint8_t *source_, *walker_;
  int64_t half_bytes_, pass_bytes_;
  int k_left_;
  uint32_t inside_;  // a bit for each copy whose row is within the weights
};

}  // namespace tw
