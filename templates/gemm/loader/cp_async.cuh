// Fills the stages of mma_sync_mainloop.cuh by cp.async, from every thread.
#pragma once

#include "gemm/loader/global_operand.cuh"
#include "gemm/mma_sync_mainloop.cuh"
#include "include/cp_async.cuh"

namespace tw {

// One thread's share of copying an operand's tiles, k-block after k-block. Neighbouring threads take a
// swizzle atom's row, so each cache line is asked for once. Rows must start and end on 16 bytes.
template <class Operand, int kThreads>
class AsyncTileCopy {
  using Layout = OperandLayout<Operand>;
  // What the block copies with one instruction: some rows of a swizzle atom, or all rows of several.
  static constexpr int kLines = kThreads / Layout::kAtomChunks;
  static constexpr int kPassRows = kLines < Operand::kRows ? kLines : Operand::kRows;
  static constexpr int kPassCols = kLines / kPassRows * Operand::kAtomCols;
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

  // Called for each index in turn, with an L2Policy or none. A pointer walks down the tile.
  template <class... Policy>
  __device__ void copy(uint32_t tile, int index, Policy... policy) {
    const int row = index / kAcross * kPassRows, col = index % kAcross * kPassCols;
    const int mn = Operand::kKMajor ? row : col, k = Operand::kKMajor ? col : row;
    if (col == 0) walker_ = row == 0 ? source_ : advanced(walker_, pass_bytes_);
    cp_async(tile + target_ + Operand::offset(row, col), walker_ + col * Layout::kElementBytes,
             k < k_left_ ? inside_ : 0, mn / kPassMN, policy...);
    if (index == kCopies - 1) {
      source_ = Operand::kKMajor ? source_ + Operand::kCols * Layout::kElementBytes
                                 : advanced(walker_, pass_bytes_);
      k_left_ -= Operand::kExtentK;
    }
  }

  // The whole block brings all of these k-blocks into L2, four lines of a row at a time.
  static __device__ void prefetch(const GlobalOperand& tile) {
    constexpr int kLineBytes = 128, kRowThreads = 4;
    const int mn = min(tile.mn_left, Operand::kExtentMN);
    const int rows = Operand::kKMajor ? mn : tile.k_left;
    const int bytes = (Operand::kKMajor ? tile.k_left : mn) * Layout::kElementBytes;
#pragma unroll 1
    for (int row = threadIdx.x / kRowThreads; row < rows; row += kThreads / kRowThreads) {
      const uint8_t* start = tile.corner + row * (Operand::kKMajor ? tile.mn_bytes : tile.k_bytes);
#pragma unroll 1
      for (int byte = threadIdx.x % kRowThreads * kLineBytes; byte < bytes; byte += kRowThreads * kLineBytes)
        prefetch_l2(start + byte);
    }
  }

 private:
  static __device__ int line() { return threadIdx.x / Layout::kAtomChunks; }
  static __device__ int row() { return line() % kPassRows; }
  static __device__ int col() {
    return line() / kPassRows * Operand::kAtomCols +
           threadIdx.x % Layout::kAtomChunks * Layout::kChunkElements;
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

// A k-block is one cp.async group of each thread.
template <class Stage, int kStages>
struct CpAsyncGroups : MultistageLoader<Stage, kStages> {
  __device__ void commit(uint32_t) { cp_async_commit(); }

  template <int kPending>
  __device__ void wait_before_sync() {
    cp_async_wait<kPending>();
  }
};

template <class Args, class Stage, int kStages, int kThreads>
class AsyncCopyLoader : public CpAsyncGroups<Stage, kStages> {
 public:
  __device__ explicit AsyncCopyLoader(const Args& args) : args_(args) {}

  // Asks for the first weights before pdl_wait(), as TmaLoader does. Older GPUs start no kernel early.
  template <class Scheduler>
  __device__ void init(Scheduler scheduler) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (!kIsForDecode) return;
    Work work;
    if (args_.loader.b_access.prefetched_k_blocks == 0 || !scheduler.next(work)) return;
    work.k_blocks = min(work.k_blocks, args_.loader.b_access.prefetched_k_blocks);
    CopyB::prefetch(global_b<Stage::kTileK>(args_, work));
#endif
  }

  __device__ void begin(const Work& work) {
    a_.begin(global_a<Stage::kTileK>(args_, work));
    b_.begin(global_b<Stage::kTileK>(args_, work));
  }

  // K-blocks past the tile's last are zeros, which keeps the count of groups the same to the end.
  __device__ void fetch(uint32_t stage, int part, int parts) {
    constexpr int kCopies = CopyA::kCopies + CopyB::kCopies;
#pragma unroll
    for (int index = 0; index < kCopies; ++index) {
      if (index * parts / kCopies != part) continue;
      if (index < CopyA::kCopies) {
        a_.copy(stage, index);
      } else if constexpr (kIsForDecode) {
        b_.copy(stage + sizeof(Stage::a), index - CopyA::kCopies,
                L2Policy::evict_first_if(args_.loader.b_access.read_once));
      } else {
        b_.copy(stage + sizeof(Stage::a), index - CopyA::kCopies);
      }
    }
  }

 private:
  static constexpr bool kIsForDecode = Stage::kTileM <= 64;
  using CopyA = AsyncTileCopy<typename Stage::A, kThreads>;
  using CopyB = AsyncTileCopy<typename Stage::B, kThreads>;

  const Args& args_;
  CopyA a_;
  CopyB b_;
};

}  // namespace tw
