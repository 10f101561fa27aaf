// Stores one piece of a warp's fragment, of 16 x kCols, with its residual. If kSwapped, the fragment holds
// the transpose of the result.
//
// The piece is rounded, and regrouped by rows in shared memory, so that each lane stores 16 bytes. The result
// and any residual must have 16 bits, and rows that start and end on 16 bytes.
#pragma once

#include "gemm/epilogue/staged_residual.cuh"
#include "include/shared_access.cuh"
#include "include/tile.cuh"

namespace tw {

// It serves one tile, and works out beforehand all that its pieces have in common. `corner` is the tile's row
// and column in the result, `at` a piece's within the tile, and `box` shared memory for the piece.
template <class Args, int kCols, bool kSwapped>
class PieceStore {
  static constexpr int kValues = kCols / 2, kSquares = kCols / 16;
  static constexpr int kBoxCols = kSwapped ? kFragmentRows : kCols, kRowLanes = kBoxCols / kRowVector;
  static constexpr int kPassRows = kWarpThreads / kRowLanes, kPassBytes = kWarpThreads * sizeof(uint4);
  using Box = SharedTile<Float16, kSquares * kPassRows, kBoxCols, 2 * kBoxCols>;

 public:
  using Vectors = uint4[kSquares];

  __device__ PieceStore(const Args& args, const Work& work, int2 corner) : args_(args), output_(args) {
    const uint32_t lane = lane_index(), row = lane / kRowLanes, col = lane % kRowLanes * kRowVector;
    out_ = output_.address(work, corner.x + row, corner.y + col);
    residual_ = output_.residual_address(work, corner.x + row, corner.y + col);
    left_ = {args.m - corner.x - static_cast<int>(row), args.n - corner.y - static_cast<int>(col)};
    vector_ = swizzled(row, col);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      chunks_[square] = kSwapped ? swizzled(16 * square + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8)
                                 : swizzled(lane % 16, 16 * square + lane / 16 * 8);
    }
  }

  __device__ void fetch_residual(Vectors& residual, int2 at) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i, at.x += kPassRows)
      load_global_if(holds(at), residual[i], residual_ + offset(args_.epilogue.residual, at));
  }

  __device__ void add_residual(float (&values)[kValues], const Vectors& residual, uint32_t box) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) store_shared(box + vector_ + i * kPassBytes, residual[i]);
    add_staged_residual<kSwapped>(output_, values, [&](int square) { return box + chunks_[square]; });
  }

  // `pairs` are its rounded values. The warp must sync between this and `load`.
  __device__ void stage(const uint32_t* pairs, uint32_t box) const {
#pragma unroll
    for (int square = 0; square < kSquares; ++square, pairs += 4)
      (kSwapped ? stmatrix_x4_trans : stmatrix_x4)(box + chunks_[square], pairs[0], pairs[1], pairs[2],
                                                   pairs[3]);
  }

  __device__ void load(Vectors& vectors, uint32_t box) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      float x, y, z, w;
      load_shared(x, y, z, w, box + vector_ + i * kPassBytes);
      vectors[i] = {__float_as_uint(x), __float_as_uint(y), __float_as_uint(z), __float_as_uint(w)};
    }
  }

  __device__ void store(const Vectors& vectors, int2 at) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i, at.x += kPassRows)
      store_global_if(holds(at), out_ + offset(args_.epilogue.out, at), vectors[i]);
  }

 private:
  static __device__ uint32_t swizzled(uint32_t row, uint32_t col) {
    const Box& any = dynamic_shared<Box>();
    return any.address(row, col) - shared_address(&any);
  }

  template <class Strided>
  static __device__ int64_t offset(const Strided& array, int2 at) {
    return static_cast<uint32_t>(at.x) * array.row_bytes + static_cast<uint32_t>(2 * at.y);
  }

  __device__ bool holds(int2 at) const { return at.x < left_.x && at.y < left_.y; }

  const Args& args_;
  const Output<Args> output_;
  // These are the lane's own, in the tile's first piece.
  uint8_t* out_;
  const uint8_t* residual_;
  int2 left_;                           // rows and columns to the result's edge
  uint32_t vector_, chunks_[kSquares];  // where in a box it reads a row, and what it gives stmatrix
};

}  // namespace tw
