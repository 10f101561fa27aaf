// Fills the stages of mma_sync_mainloop.cuh with packed weights, their strips of scales, and x, by cp.async.
#pragma once

#include "gemm/loader/cp_async.cuh"
#include "gemm/quantized/stage.cuh"

namespace tw {

// Where a tile's rows of x are. The grouped matmul has another such policy.
template <class Args>
class DenseRows {
 public:
  static constexpr bool kNeedNoLoads = true;

  __device__ DenseRows(const Args& args, const Work& work) : args_(args), work_(work) {}

  static __device__ int count(const Args& args, const Work& work) { return args.m - work.row; }

  __device__ const uint8_t* address(int row) const {
    const auto& x = args_.loader.x;
    return x.address + work_.outer_batch * x.outer_bytes + work_.inner_batch * x.inner_bytes +
           (work_.row + row) * x.row_bytes;
  }

 private:
  const Args& args_;
  const Work& work_;
};

// Decoding leaves few issue slots to spare, so a thread has only one pointer for each array, and one counter.
template <class Args, class Rows, int kStages, int kThreads>
class QuantizedLoader : public CpAsyncGroups<QuantizedStage, kStages> {
  using Stage = QuantizedStage;
  // Half of the threads take each half of the weights, a strip at a time.
  static constexpr int kHalfThreads = kThreads / 2, kRowThreads = Stage::kRowBytes / kChunkBytes;
  static constexpr int kPassBytes = kHalfThreads * kChunkBytes;
  static constexpr int kXThreads = sizeof(Stage::x[0]) / kChunkBytes, kXRows = kThreads / kXThreads;
  static constexpr int kXPasses = Stage::kTileM / kXRows;
  static_assert(kHalfThreads == kStripRows * kRowThreads && kHalfThreads == Stage::kHalfRows);

 public:
  __device__ explicit QuantizedLoader(const Args& args) : args_(args), packing_(args.loader.packing) {}

  // Asks for the first codes before pdl_wait(), as TmaLoader does. Older GPUs start no kernel early.
  template <class Scheduler>
  __device__ void init(Scheduler scheduler) {
#if __CUDA_ARCH__ >= 900
    if constexpr (Rows::kNeedNoLoads) {
      Work work;
      if (!scheduler.next(work)) return;
      // A thread takes one row, and every other line of the rows that share them.
      const WeightRun run = half_of(args_, work, half());
      const int row = run.first_row + in_half(), step = is_fp8(packing_) ? 1 : 2;
      const int k_blocks = row < packing_.rows ? min(work.k_blocks, step * args_.loader.prefetched_lines) : 0;
#pragma unroll 1
      for (int i = row % step; i < k_blocks; i += step)
        prefetch_l2(run.matrix + codes_offset(packing_, row, (work.first_k_block + i) * kPanel));
    }
#endif
  }

  __device__ void begin(const Work& work) {
    is_fp8_ = is_fp8(packing_);
    may_have_long_strips_ = true;
    k_block_ = work.first_k_block;
    end_ = args_.product.added_splits ? 0 : work.end_k_block();

    const WeightRun run = half_of(args_, work, half());
    const int own_rows = min(packing_.rows - run.first_row, Stage::kHalfRows - half() * work.spare_cols);
    const int strips = max(0, own_rows / kStripRows);
    has_strips_ = kept((1 << strips) - 1);
    codes_ = run.matrix + codes_offset(packing_, run.first_row + in_half() / kRowThreads, k_block_ * kPanel) +
             in_half() % kRowThreads * kChunkBytes;
    scales_ = run.matrix + strips_offset(packing_, k_block_) + scale_offset(packing_, run.first_row, 0) +
              in_half() * kChunkBytes;
    scale_bytes_ = strips * packing_.strip_bytes - in_half() * kChunkBytes;
    // The scales of whole rows stay in the stages, once each has them.
    scales_end_ = kept(scale_bytes_ <= 0 ? 0 : packing_.scale_panel_bytes ? end_ : k_block_ + kStages);

    const Rows rows(args_, work);
    const int k = threadIdx.x % kXThreads * kWordCodes, count = Rows::count(args_, work);
    is_tall_ = count > kFragmentRows;
#pragma unroll
    for (int pass = 0; pass < kXPasses; ++pass) {
      const int row = threadIdx.x / kXThreads + pass * kXRows;
      x_[pass] = rows.address(row) + (k_block_ * kPanel + k) * sizeof(uint16_t);
      x_ends_[pass] = kept(row < count ? (args_.k - k + kPanel - 1u) / kPanel : 0);
    }
  }

  // Within a decoder's loop, these choices are constants.
  template <class Decoding>
  __device__ void expect(const Decoding&) {
    is_fp8_ = Decoding::kIsFp8;
    may_have_long_strips_ = Decoding::kHasLongStrips;
    is_tall_ = Decoding::kSteps > 2;
  }

  // Stages past the tile's last k-block keep what they hold, and are never read.
  __device__ void fetch(uint32_t stage, int, int) {
    if (k_block_ >= end_) return;
    const L2Policy policy = L2Policy::evict_first_if(args_.loader.read_once);
#pragma unroll
    for (int strip = 0; strip < Stage::kHalfStrips; ++strip) {
      const uint32_t target = stage + codes_target_ + strip * kPassBytes;
      if (is_fp8_) {
        const uint8_t* const line = codes_ + strip * uint64_t(kStripRows * packing_.row_bytes);
        cp_async(target, line, has_strips_, strip, policy);
        cp_async(target + Stage::kPlaneBytes, line + Stage::kRowBytes, has_strips_, strip, policy);
      } else {
        cp_async(target, codes_ + strip * kPassBytes, has_strips_, strip, policy);
      }
    }
    fetch_x<0>(stage);
    fetch_x<1>(stage);
    cp_async_below<false>(stage + scales_target_, scales_, k_block_, scales_end_);
    if (may_have_long_strips_) {
#pragma unroll 1
      for (int byte = kPassBytes; byte < scale_bytes_; byte += kPassBytes)
        cp_async(stage + scales_target_ + byte, scales_ + byte, 1, 0);
    }
    if (is_tall_) {
      fetch_x<2>(stage);
      fetch_x<3>(stage);
    }
    codes_ += panel_bytes_;
    scales_ += scale_panel_bytes_;
    ++k_block_;
  }

 private:
  static __device__ int half() { return threadIdx.x / kHalfThreads; }
  static __device__ int in_half() { return threadIdx.x % kHalfThreads; }

  // Eight rows. What lies past the last row or past K is zeros.
  template <int kPass>
  __device__ void fetch_x(uint32_t stage) {
    cp_async_below<true, kPass * kXRows * sizeof(Stage::x[0])>(stage + x_target_, x_[kPass], k_block_,
                                                               x_ends_[kPass]);
    x_[kPass] += sizeof(Stage::x[0]);
  }

  const Args& args_;
  const decltype(Args::loader.packing)& packing_;
  const uint64_t panel_bytes_ = packing_.panel_bytes, scale_panel_bytes_ = packing_.scale_panel_bytes;
  const uint32_t codes_target_ = kept(Stage::codes_at(
      threadIdx.x / kRowThreads % kStripRows + half() * Stage::kHalfRows, threadIdx.x % kRowThreads));
  const uint32_t x_target_ = kept(Stage::x_at(threadIdx.x / kXThreads, threadIdx.x % kXThreads));
  const uint32_t scales_target_ =
      kept(Stage::strips_at(is_fp8(packing_)) + half() * Stage::kHalfStrips * packing_.strip_bytes +
           in_half() * kChunkBytes);
  const uint8_t *codes_, *scales_, *x_[kXPasses];
  int k_block_, end_, scales_end_, x_ends_[kXPasses];  // in k-blocks
  int scale_bytes_;                                    // from this thread's first on
  uint32_t has_strips_;                                // a bit for each
  bool is_tall_, is_fp8_, may_have_long_strips_;
};

}  // namespace tw
