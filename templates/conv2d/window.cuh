// In an implicit GEMM, the matrix A is never stored. Each of its rows is a window: all of the input that a
// filter meets for one pixel of the result.
#pragma once

#include "include/prelude.cuh"

namespace tw {

// Where a window's first tap lies in x. In the padding, h or w is outside the image.
struct Window {
  int image, h, w;

  template <class WindowArguments>
  static __device__ Window of_row(const WindowArguments& args, int row) {
    const auto [line, across] = args.out_width.divide(row);
    const auto [image, down] = args.out_height.divide(line);
    return {image, down * args.stride.y - args.padding.y, across * args.stride.x - args.padding.x};
  }
};

// A stretch of K: some of the channels of one tap.
struct Piece {
  int filter_row, filter_col;
  int in_tap;  // how many pieces of this tap come before it

  template <class WindowArguments>
  static __device__ Piece numbered(const WindowArguments& args, int number) {
    const auto [tap, in_tap] = args.tap_pieces.divide(number);
    const auto [filter_row, filter_col] = args.filter_width.divide(tap);
    return {filter_row, filter_col, in_tap};
  }
};

}  // namespace tw
