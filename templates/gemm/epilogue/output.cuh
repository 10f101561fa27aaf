// What ends a matmul, for one accumulator value: bias, activation, conversion and a plain store.
// All are chosen at run time, by branches that a whole warp takes together, so they add no variants.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/scheduler/work.cuh"
#include "include/any_float.cuh"

namespace tw {

template <class Args>
class Output {
 public:
  __device__ explicit Output(const Args& args) : args_(args) {}

  // 0 past the last column, and if there is no bias. Widening is a separate call, since it waits for the
  // load.
  __device__ uint32_t bias_bits(int col) const {
    if (!args_.epilogue.bias.address || col >= args_.n) return 0;
    return load_float_bits(args_.epilogue.bias.address + col * args_.epilogue.bias.col_bytes,
                           args_.epilogue.bias.type);
  }

  __device__ float widen_bias(uint32_t bits) const {
    return widen_float_bits(bits, args_.epilogue.bias.type);
  }

  __device__ float bias(int col) const { return widen_bias(bias_bits(col)); }

  // Ask only if the result has 16 bits.
  __device__ uint32_t pack(float low, float high) const {
    return args_.epilogue.out.type == FloatType::kFloat16 ? Float16::pack(low, high)
                                                          : Bfloat16::pack(low, high);
  }

  __device__ bool holds(int row, int col) const { return row < args_.m && col < args_.n; }

  __device__ uint8_t* address(const Work& work, int row, int col) const {
    const auto& out = args_.epilogue.out;
    return out.address + work.outer_batch * out.outer_bytes + work.inner_batch * out.inner_bytes +
           row * out.row_bytes + col * out.col_bytes;
  }

  // Any strides and alignment. An element outside the result is dropped.
  __device__ void store(const Work& work, int row, int col, float value) const {
    if (!holds(row, col)) return;
    if (args_.epilogue.out.type == FloatType::kFloat32) {
      store_global(address(work, row, col), value);
    } else {
      store_global(address(work, row, col), static_cast<uint16_t>(pack(value, 0.0f)));
    }
  }

  // Columns `col` and `col` + 1 of a row that the result has: in one store if the address allows it.
  __device__ void store_pair(uint8_t* address, int col, float2 pair) const {
    if (args_.epilogue.out.type == FloatType::kFloat32) {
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
    const bool adjacent = args_.epilogue.out.col_bytes == sizeof(One) && col + 1 < args_.n;
    if (adjacent && reinterpret_cast<uint64_t>(address) % sizeof(Both) == 0) {
      store_global(address, both);
    } else {
      if (col < args_.n) store_global(address, left);
      if (col + 1 < args_.n) store_global(address + args_.epilogue.out.col_bytes, right);
    }
  }

  const Args& args_;
};

}  // namespace tw
