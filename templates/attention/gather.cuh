// Loads a tile of K or V by cp.async, a row at a time, so its keys may lie in pages of any size. An fp8 tile
// lands in the place of the 16-bit one, and is widened there.
#pragma once

#include "attention/pages.cuh"
#include "include/cp_async.cuh"
#include "include/fp8.cuh"
#include "include/shared_access.cuh"

namespace tw::attention {

// `Tile` gives the rows and the swizzle, which K and V share. They may differ in their number of atoms.
// kWarps warps take turns with the rows, and `warp` counts among those.
template <class Tile, int kWarps, bool kFp8>
class Gather {
  using Layout = OperandLayout<Tile>;
  // Neighbouring lanes take one row of a swizzle atom, so each cache line is asked for once.
  static constexpr int kLaneCols = kFp8 ? kChunkBytes : Layout::kChunkElements;
  static constexpr int kRowLanes = Tile::kAtomCols / kLaneCols, kPassRows = kWarpThreads / kRowLanes;
  static constexpr int kElementBytes = kChunkBytes / kLaneCols, kPassStride = kWarps * kPassRows;
  static_assert(Tile::kRows % kPassRows == 0);

 public:
  // A key that has no page, and columns past `cols`, are never read, and arrive as zeros.
  template <class Args, class Strided, class... Policy>
  static __device__ void copy(uint32_t tile, int atoms, const Args& args, const Task& task,
                              const Strided& array, int cols, int first_key, int warp, Policy... policy) {
    const uint32_t lane = lane_index(), lane_row = lane / kRowLanes, lane_col = lane % kRowLanes * kLaneCols;
#pragma unroll 1
    for (int row = warp * kPassRows; row < Tile::kRows;) {
      // Each lane looks up one of the warp's next 32 rows, and hands its address to the lanes that copy it.
      const int own_row = row + lane / kPassRows * kPassStride + lane % kPassRows;
      const Slot slot = locate(args, task, first_key + min(own_row, Tile::kRows - 1));
      const uint8_t* address = row_address(array, slot.page, task.kv_head, slot.row);
      const uint8_t* own = slot.page == kNoPage ? nullptr : address;
#pragma unroll 1
      for (int owner = 0; owner < kWarpThreads && row < Tile::kRows; owner += kPassRows, row += kPassStride) {
        const uint64_t start = __shfl_sync(~0u, reinterpret_cast<uint64_t>(own), owner + lane_row);
        const uint8_t* source = reinterpret_cast<const uint8_t*>(start) + lane_col * kElementBytes;
        const uint32_t target = tile + Layout::stored(row + lane_row, lane_col);
        const int cols_left = start ? cols - static_cast<int>(lane_col) : 0;
#pragma unroll
        for (int atom = 0; atom < Tile::kAtoms; ++atom) {
          if (atom >= atoms) break;
          cp_async(target + atom * Tile::kAtomBytes, source + atom * Tile::kAtomCols * kElementBytes,
                   atom * Tile::kAtomCols < cols_left, /*bit of that mask*/ 0, policy...);
        }
      }
    }
  }

  // Once this thread's copies have landed. Each chunk of codes fills its own place and the one beside it, so
  // no thread touches another's bytes.
  static __device__ void widen(uint32_t tile, int atoms, int warp) {
    static_assert(kFp8);
    const uint32_t lane = lane_index(), lane_row = lane / kRowLanes, lane_col = lane % kRowLanes * kLaneCols;
#pragma unroll 1
    for (int row = warp * kPassRows; row < Tile::kRows; row += kPassStride) {
      uint32_t chunk = tile + Layout::stored(row + lane_row, lane_col);
#pragma unroll 1
      for (int atom = 0; atom < atoms; ++atom, chunk += Tile::kAtomBytes) {
        uint4 codes;
        load_shared(codes, chunk);
        store_shared(chunk, widened(codes.x, codes.y));
        store_shared(chunk ^ kChunkBytes, widened(codes.z, codes.w));
      }
    }
  }

 private:
  static __device__ uint4 widened(uint32_t first, uint32_t second) {
    constexpr typename Tile::Element kTo{};
    return {widen_e4m3x2(first, kTo), widen_e4m3x2(first >> 16, kTo), widen_e4m3x2(second, kTo),
            widen_e4m3x2(second >> 16, kTo)};
  }
};

// MLA keeps V as the first columns of K, so one tile serves as both. Plans know no addresses, so the device
// has to notice.
template <class Source>
__device__ bool v_is_in_k(const Source& k, const Source& v) {
  return v.array.address == k.array.address && v.array.row_bytes == k.array.row_bytes &&
         v.array.inner_bytes == k.array.inner_bytes && v.array.outer_bytes == k.array.outer_bytes &&
         v.cols <= k.cols;
}

}  // namespace tw::attention
