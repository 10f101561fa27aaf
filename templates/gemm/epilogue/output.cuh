// The last k-blocks of a matmul for one accumulator value: bias, activation, conversion and a plain store.
// All are chosen at run time, by branches that a whole warp takes together, so they add no variants.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/elements.cuh"

namespace tw {

// In the order of FLOAT_DTYPES and ACTIVATIONS in ops/matmul.py.
enum FloatType { kFloat16, kBfloat16, kFloat32 };
enum Activation { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };

// Nothing here calls the division subroutine: a call among wgmma makes ptxas serialise them.
__device__ inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

template <int kValues, class Function>
__device__ void transform(float (&values)[kValues], Function function) {
#pragma unroll
  for (float& value : values) value = function(value);
}

template <int kValues>
__device__ void activate(float (&values)[kValues], int activation) {
  if (activation == kRelu) {
    // Unlike fmaxf, this keeps a NaN.
    transform(values, [](float x) { return x < 0.0f ? 0.0f : x; });
  } else if (activation == kGelu) {
    transform(values, [](float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); });
  } else if (activation != kIdentity) {
    // (1 + tanh u) / 2 is sigmoid 2u, so the tanh form of GELU differs from SiLU only by a polynomial.
    transform(values, [&](float x) {
      return x * sigmoid(activation == kSilu ? x : x * (1.59576912f + 0.07135481f * x * x));
    });
  }
}

template <class Args>
class Output {
 public:
  __device__ explicit Output(const Args& args) : args_(args) {}

  // 0 past the last column, and if there is no bias. Widening is a separate call, since it waits for the
  // load.
  __device__ uint32_t bias_bits(int col) const {
    if (!args_.bias || col >= args_.n) return 0;
    const uint8_t* address = args_.bias + col * args_.bias_byte_stride;
    return args_.bias_type == kFloat32 ? *reinterpret_cast<const uint32_t*>(address)
                                       : *reinterpret_cast<const uint16_t*>(address);
  }

  __device__ float widen_bias(uint32_t bits) const {
    const uint16_t low = bits;
    if (args_.bias_type == kFloat32) return __uint_as_float(bits);
    return args_.bias_type == kFloat16 ? Float16{low}.widen() : Bfloat16{low}.widen();
  }

  __device__ float bias(int col) const { return widen_bias(bias_bits(col)); }

  // Ask only if the result has 16 bits.
  __device__ uint32_t pack(float low, float high) const {
    return args_.out_type == kFloat16 ? Float16::pack(low, high) : Bfloat16::pack(low, high);
  }

  __device__ bool holds(int row, int col) const { return row < args_.m && col < args_.n; }

  __device__ uint8_t* address(const Work& work, int row, int col) const {
    return args_.out + work.outer_batch * args_.out_outer_bytes + work.inner_batch * args_.out_inner_bytes +
           row * args_.out_row_bytes + col * args_.out_col_bytes;
  }

  // Any strides and alignment. An element outside the result is dropped.
  __device__ void store(const Work& work, int row, int col, float value) const {
    if (!holds(row, col)) return;
    if (args_.out_type == kFloat32) {
      store_global(address(work, row, col), value);
    } else {
      store_global(address(work, row, col), static_cast<uint16_t>(pack(value, 0.0f)));
    }
  }

  // Columns `col` and `col` + 1 of a row that the result has: in one store if the address allows it.
  __device__ void store_pair(uint8_t* address, int col, float2 pair) const {
    if (args_.out_type == kFloat32) {
      store_both(address, col, pair, pair.x, pair.y);
    } else {
      const uint32_t packed = pack(pair.x, pair.y);
      store_both(address, col, packed, static_cast<uint16_t>(packed), static_cast<uint16_t>(packed >> 16));
    }
  }

 private:
  template <class Value>
  static __device__ void store_global(uint8_t* address, Value value) {
    *reinterpret_cast<Value*>(address) = value;
  }

  template <class Both, class One>
  __device__ void store_both(uint8_t* address, int col, Both both, One left, One right) const {
    const bool adjacent = args_.out_col_bytes == sizeof(One) && col + 1 < args_.n;
    if (adjacent && reinterpret_cast<uint64_t>(address) % sizeof(Both) == 0) {
      store_global(address, both);
    } else {
      if (col < args_.n) store_global(address, left);
      if (col + 1 < args_.n) store_global(address + args_.out_col_bytes, right);
    }
  }

  const Args& args_;
};

}  // namespace tw
