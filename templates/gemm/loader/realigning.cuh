// Fills the stages of wgmma_mainloop.cuh when the rows of A do not start on 16 bytes, as with the logits of a
// vocabulary of 50257. A copy in the workspace would move all of A through DRAM twice more.
//
// Each of the four warps owns a stage. It has TMA load B, copies the aligned chunks that hold its piece of A,
// and once they have landed shifts them into place. So three stages are in flight while it waits.
#pragma once

#include "gemm/loader/global_operand.cuh"
#include "gemm/loader/tma.cuh"
#include "include/cp_async.cuh"
#include "include/shared_access.cuh"
#include "include/straddle.cuh"

namespace tw {

// One warp's copy of a tile. A line is a row of a swizzle atom, and straddles nine aligned chunks: eight wait
// where the line will be, and the ninth in registers. The first chunk may begin before its row, though never
// before its allocation, which is aligned.
template <class Operand>
class RealigningTileCopy {
  using Layout = OperandLayout<Operand>;
  static constexpr int kChunks = Layout::kAtomChunks, kPassRows = kWarpThreads / kChunks;
  static constexpr int kLaneLines = Operand::kAtoms * Operand::kRows / kWarpThreads;
  static_assert(Layout::kElementBytes == 2 && kChunks == 8 && Operand::kRows % kWarpThreads == 0);

 public:
  __device__ RealigningTileCopy(Operand& tile, const GlobalOperand& source)
      : tile_(shared_address(&tile)),
        corner_(source.corner),
        pitch_(Operand::kKMajor ? source.mn_bytes : source.k_bytes),
        rows_(Operand::kKMajor ? source.mn_left : source.k_left),
        cols_(min(Operand::kKMajor ? source.k_left : source.mn_left, 2 * Operand::kCols)) {}

  // Away from the edges, the copies take under half the instructions.
  __device__ void start() {
    if (rows_ >= Operand::kRows && cols_ >= Operand::kCols + Layout::kChunkElements) {
      start_copies</*clipped*/ false>();
    } else {
      start_copies</*clipped*/ true>();
    }
  }

  // Each lane walks along whole lines. Thanks to the swizzle, eight lanes cover all banks.
  __device__ void finish() const {
    const uint32_t shift = line_at(lane_index(), 0).start, own = Layout::stored(lane_index(), 0);
    cp_async_wait<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneLines; ++i) {
      const auto address = [&](int chunk) {
        return tile_ + Layout::moved(own, i * kWarpThreads * Operand::kSwizzleBytes + chunk * kChunkBytes);
      };
      // Loads run a chunk ahead, since none may pass a store.
      uint4 low = load_chunk(address(0)), high = load_chunk(address(1)), next;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk, low = high, high = next) {
        next = chunk + 2 < kChunks ? load_chunk(address(chunk + 2)) : ninths_[i];
        store_shared(address(chunk), Straddle{low, high, shift}.realigned());
      }
    }
  }

 private:
  struct Line {
    const uint8_t* chunks;
    int start, end;  // in bytes from there: of the line, and of its row. `end` is 0 outside the matrix
  };

  static __device__ int own_row(int i) { return i * kWarpThreads % Operand::kRows + lane_index(); }
  static __device__ int own_col(int i) { return i * kWarpThreads / Operand::kRows * Operand::kAtomCols; }

  __device__ Line line_at(int row, int col) const {
    const uint8_t* first = corner_ + row * pitch_ + col * Layout::kElementBytes;
    const int start = reinterpret_cast<uint64_t>(first) % kChunkBytes;
    return {first - start, start,
            row < rows_ && col < cols_ ? start + (cols_ - col) * Layout::kElementBytes : 0};
  }

  // Neighbouring lanes take a line, so each sector is asked for once. Rows that lie eight apart are aligned
  // alike, so one Line serves them all.
  template <bool kClipped>
  __device__ void start_copies() {
    const int chunk = lane_index() % kChunks;
#pragma unroll
    for (int part = 0; part < Operand::kAtoms * 8 / kPassRows; ++part) {
      const int first = part * kPassRows % 8 + lane_index() / kChunks;
      const int col = part * kPassRows / 8 * Operand::kAtomCols;
      const Line line = line_at(first, col);
      const uint32_t target = tile_ + Layout::stored(first, col + chunk * Layout::kChunkElements);
      const int bytes = max(0, min(line.end - chunk * kChunkBytes, kChunkBytes));
      const uint8_t* source = line.chunks + chunk * kChunkBytes;
#pragma unroll
      for (int row = 0; row < Operand::kRows; row += 8, source += 8 * pitch_) {
        const int inside = row < rows_ - first ? bytes : 0;
        cp_async_zfill(target + Operand::offset(row, 0), source, kClipped ? inside : kChunkBytes);
      }
    }
    cp_async_commit();
#pragma unroll
    for (int i = 0; i < kLaneLines; ++i) ninths_[i] = ninth_of<kClipped>(line_at(own_row(i), own_col(i)));
  }

  static __device__ uint4 load_chunk(uint32_t address) {
    float x, y, z, w;
    load_shared(x, y, z, w, address);
    return {__float_as_uint(x), __float_as_uint(y), __float_as_uint(z), __float_as_uint(w)};
  }

  // Where the row ends inside it, what follows must neither be read nor reach a sum.
  template <bool kClipped>
  static __device__ uint4 ninth_of(const Line& line) {
    const uint8_t* source = line.chunks + kChunks * kChunkBytes;
    const int bytes = line.end - kChunks * kChunkBytes;
    if (!kClipped || bytes >= kChunkBytes) return *reinterpret_cast<const uint4*>(source);
    const auto half = [&](int at) -> uint32_t {
      return at < bytes ? *reinterpret_cast<const uint16_t*>(source + at) : 0;
    };
    const auto word = [&](int at) { return half(at) | half(at + 2) << 16; };
    return {word(0), word(4), word(8), word(12)};
  }

  const uint32_t tile_;
  const uint8_t* const corner_;
  const int64_t pitch_;
  const int rows_, cols_;
  uint4 ninths_[kLaneLines];
};

// The blocks of a cluster share B.
template <class Args, class Stage_, class Cluster>
class RealigningLoader {
  using Boxes = TmaLoader<Args, Stage_, Cluster>;
  static_assert(Cluster::kCols == 1);

 public:
  using Stage = Stage_;
  static constexpr int kArrivals = 2;  // for TMA's boxes, and once A is in place
  static constexpr int kMulticastBlocks = Cluster::kSize;
  static constexpr int kWarps = kWarpgroupWarps, kRegisters = 56;

  __device__ explicit RealigningLoader(const Args& args) : args_(args) {}

  __device__ void prefetch() const { args_.loader.b.prefetch(); }

  // It is for products with many rows.
  template <class Scheduler>
  __device__ void prefetch_weights(Scheduler) const {}

  static __device__ bool takes_part(int) { return true; }

  __device__ void load(Stage& stage, Barrier& full, const Work& work, int k_block) const {
    if (elect_one()) {
      const auto& access = args_.loader.b_access;
      const auto at =
          Boxes::template corner<typename Stage::B>(work.col, k_block * Stage::kTileK, work, access.batches);
      full.arrive_and_expect_tx(sizeof(stage.b));
      Boxes::template load_slice<Cluster::kRows>(stage.b, args_.loader.b, at, full, Boxes::policy_of(access),
                                                 Cluster::row(), Cluster::same_col());
    }
    const int depth = (k_block - work.first_k_block) * Stage::kTileK;
    RealigningTileCopy<typename Stage::A> copy(stage.a, global_a<Stage::kTileK>(args_, work).from(0, depth));
    copy.start();
    copy.finish();
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) full.arrive();
  }

 private:
  const Args& args_;
};

}  // namespace tw
