// What ends a matmul: bias, activation, residual, rounding and a store, in that order. All are chosen at run
// time, by branches that a whole warp takes together, so they add no variants.
//
// Every epilogue is made of these steps, and none of them can be fused with its neighbour. So the same sum
// gives the same bits in every kernel.
#pragma once

#include "gemm/epilogue/activation.cuh"
#include "gemm/epilogue/global_access.cuh"
#include "gemm/scheduler/work.cuh"
#include "include/any_float.cuh"
#include "include/l2.cuh"

namespace tw {

// The 16-bit values that one lane loads or stores at a time.
constexpr int kRowVector = 8;

// A pattern says where in the result each of a lane's values lies, counted from the first.
struct AlongRow {
  static __device__ constexpr int row(int) { return 0; }
  static __device__ constexpr int col(int i) { return i; }
};

template <int kPitch>
struct PairsDown {
  static __device__ constexpr int row(int i) { return i / 2 * kPitch; }
  static __device__ constexpr int col(int i) { return i % 2; }
};

struct DownColumn {
  static __device__ constexpr int row(int i) { return i; }
  static __device__ constexpr int col(int) { return 0; }
};

// As an MMA leaves them. If kSwapped, it has computed the transpose.
template <bool kSwapped>
struct InFragment {
  static __device__ constexpr int row(int i) { return kSwapped ? i / 4 * 8 + i % 2 : i / 2 % 2 * 8; }
  static __device__ constexpr int col(int i) { return InFragment<!kSwapped>::row(i); }
};

// Fetching and using a value are separate calls throughout, since the second waits for the load.
template <class Args>
class Output {
 public:
  __device__ explicit Output(const Args& args) : args_(args) {}

  __device__ bool holds(int row, int col) const { return row < args_.m && col < args_.n; }

  __device__ uint8_t* address(const Work& work, int row, int col) const {
    return element(args_.epilogue.out, work, row, col);
  }

  // Past the last column, anything. Without a bias, float16's -0, which leaves every sum as it is.
  __device__ uint32_t bias_bits(int col) const {
    const auto& bias = args_.epilogue.bias;
    if (!bias.address) return 0x8000;
    return load_float_bits(bias.address + min(static_cast<uint32_t>(col), args_.n - 1) * bias.col_bytes,
                           bias.type);
  }

  __device__ float widen_bias(uint32_t bits) const { return widen(bits, args_.epilogue.bias.type); }

  __device__ float bias(int col) const { return widen_bias(bias_bits(col)); }

  __device__ bool has_residual() const { return args_.epilogue.residual.address != nullptr; }

  __device__ const uint8_t* residual_address(const Work& work, int row, int col) const {
    return element(args_.epilogue.residual, work, row, col);
  }

  // Starts to bring one row of a tile's residual into L2. It was written a few kernels ago, and a large one
  // has gone back to DRAM since.
  __device__ void prefetch_residual(const Work& work, int row, int col, int cols) const {
    const int line_cols = args_.epilogue.residual.type == FloatType::kFloat32 ? 32 : 64;
#pragma unroll 1
    for (const int end = col + cols; col < end && holds(row, col); col += line_cols)
      prefetch_l2(residual_address(work, row, col));
  }

  // Any type, strides and alignment.
  template <class Pattern, int kValues>
  __device__ void fetch_residual(uint32_t (&bits)[kValues], const Work& work, int row, int col) const {
    const auto& residual = args_.epilogue.residual;
    if (residual.type == FloatType::kFloat32) {
      for_each<Pattern, kValues>(residual, work, row, col, [&](int i, bool held, uint8_t* at) {
        bits[i] = load_global_if<32>(held, at);
      });
    } else {
      for_each<Pattern, kValues>(residual, work, row, col, [&](int i, bool held, uint8_t* at) {
        bits[i] = load_global_if<16>(held, at);
      });
    }
  }

  template <int kValues>
  __device__ void apply_residual(float (&values)[kValues], const uint32_t (&bits)[kValues]) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float other = widen(bits[i], args_.epilogue.residual.type);
      values[i] = args_.epilogue.multiplies ? __fmul_rn(values[i], other) : __fadd_rn(values[i], other);
    }
  }

  template <class Pattern, int kValues>
  __device__ void apply_residual(float (&values)[kValues], const Work& work, int row, int col) const {
    if (!has_residual()) return;
    uint32_t bits[kValues];
    fetch_residual<Pattern>(bits, work, row, col);
    apply_residual(values, bits);
  }

  // These two only if `residual_has_vectors`: it has 16 bits, and its rows start and end on 16 bytes.
  __device__ uint4 fetch_residual_vector(const Work& work, int row, int col) const {
    uint4 vector;
    load_global_if(holds(row, col), vector, residual_address(work, row, col));
    return vector;
  }

  template <int kPairs>
  __device__ void add_residual_pairs(float* values, const uint32_t (&pairs)[kPairs]) const {
    if (args_.epilogue.residual.type == FloatType::kFloat16) {
      add_pairs<Float16>(values, pairs);
    } else {
      add_pairs<Bfloat16>(values, pairs);
    }
  }

  // Ask only if the result has 16 bits.
  __device__ uint32_t pack(float low, float high) const {
    return args_.epilogue.out.type == FloatType::kFloat16 ? Float16::pack(low, high)
                                                          : Bfloat16::pack(low, high);
  }

  // The same for many, with one branch between them.
  template <int kPairs>
  __device__ void pack(uint32_t (&pairs)[kPairs], const float* values) const {
    if (args_.epilogue.out.type == FloatType::kFloat16) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pairs[i] = Float16::pack(values[2 * i], values[2 * i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pairs[i] = Bfloat16::pack(values[2 * i], values[2 * i + 1]);
    }
  }

  // Any type, strides and alignment. Values outside the result are dropped.
  template <class Pattern, int kValues>
  __device__ void store(const float (&values)[kValues], const Work& work, int row, int col) const {
    const auto& out = args_.epilogue.out;
    if (out.type == FloatType::kFloat32) {
      for_each<Pattern, kValues>(out, work, row, col, [&](int i, bool held, uint8_t* at) {
        store_global_if<32>(held, at, __float_as_uint(values[i]));
      });
    } else {
      for_each<Pattern, kValues>(out, work, row, col, [&](int i, bool held, uint8_t* at) {
        store_global_if<16>(held, at, pack(values[i], 0.0f));
      });
    }
  }

  // Only if `has_vectors`, and all eight columns are the result's.
  __device__ void store_vector(uint8_t* address, const float (&values)[kRowVector]) const {
    if (args_.epilogue.out.type == FloatType::kFloat32) {
      reinterpret_cast<float4*>(address)[0] = {values[0], values[1], values[2], values[3]};
      reinterpret_cast<float4*>(address)[1] = {values[4], values[5], values[6], values[7]};
    } else {
      *reinterpret_cast<uint4*>(address) = {pack(values[0], values[1]), pack(values[2], values[3]),
                                            pack(values[4], values[5]), pack(values[6], values[7])};
    }
  }

  // Eight neighbours in a row: as a vector, if they make one.
  __device__ void store_row(const float (&values)[kRowVector], const Work& work, int row, int col) const {
    if (args_.epilogue.has_vectors && holds(row, col + kRowVector - 1)) {
      store_vector(address(work, row, col), values);
    } else {
      store<AlongRow>(values, work, row, col);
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
  template <class Strided>
  static __device__ uint8_t* element(const Strided& array, const Work& work, int row, int col) {
    return array.address + work.outer_batch * array.outer_bytes + work.inner_batch * array.inner_bytes +
           row * array.row_bytes + col * array.col_bytes;
  }

  // Without a branch, which would cost more than the conversion that it saved.
  static __device__ float widen(uint32_t bits, FloatType type) {
    const float shifted = __uint_as_float(bits << (type == FloatType::kBfloat16 ? 16 : 0));
    const float converted = Float16{static_cast<uint16_t>(bits)}.widen();
    return type == FloatType::kFloat16 ? converted : shifted;
  }

  // Visits the place in `array` of each of a lane's values, and says whether the result has it.
  template <class Pattern, int kValues, class Strided, class Visit>
  __device__ void for_each(const Strided& array, const Work& work, int row, int col, Visit visit) const {
    uint8_t* const first = element(array, work, row, col);
    const int rows = args_.m - row, cols = args_.n - col;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      visit(i, Pattern::row(i) < rows && Pattern::col(i) < cols,
            first + Pattern::row(i) * array.row_bytes + Pattern::col(i) * array.col_bytes);
    }
  }

  template <class Element, int kPairs>
  static __device__ void add_pairs(float* values, const uint32_t (&pairs)[kPairs]) {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i)
      values[i] = __fadd_rn(values[i], Element{static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)}.widen());
  }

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
