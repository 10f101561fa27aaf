// Where the parts of a packed matrix lie. core/quantized.py draws the layout, and `packing` is its
// WeightPacking.
//
// MXFP4 and fp8 have a bfloat16 factor for each row, which saves the decode kernels work in their loops. It
// is NaN if the row holds one, and so its products must. Otherwise it is 1 for fp8, and for MXFP4 the row's
// largest scale, against which the others fit float16.
#pragma once

#include "gemm/scheduler/work.cuh"
#include "include/any_float.cuh"

namespace tw {

constexpr int kPanel = 128, kStripRows = 16;
constexpr int kWordCodes = 8;  // of four bits
constexpr int kSymmetricZero = 8;

template <class Packing>
__device__ bool is_fp8(const Packing& packing) {
  return packing.format == WeightFormat::kFp8;
}

// Of the eight codes from `k` on, in the matrix.
template <class Packing>
__device__ int64_t codes_offset(const Packing& packing, int row, uint32_t k) {
  const uint32_t in_panel = is_fp8(packing) ? k % kPanel : k % kPanel / 2;
  return k / kPanel * int64_t{packing.panel_bytes} + row * int64_t{packing.row_bytes} + in_panel;
}

// These two count from the start of a panel's strips.
template <class Packing>
__device__ uint32_t scale_offset(const Packing& packing, uint32_t row, uint32_t k_in_panel) {
  const uint32_t in_strip = row % kStripRows * packing.panel_groups + (k_in_panel >> packing.group_shift);
  return row / kStripRows * packing.strip_bytes + in_strip * packing.scale_bytes;
}

template <class Packing>
__device__ uint32_t zero_offset(const Packing& packing, uint32_t row, uint32_t k_in_panel) {
  const uint32_t in_strip = row % kStripRows * packing.panel_groups + (k_in_panel >> packing.group_shift);
  return row / kStripRows * packing.strip_bytes + kStripRows * packing.panel_groups * packing.scale_bytes +
         in_strip;
}

template <class Packing>
__device__ int64_t strips_offset(const Packing& packing, int panel) {
  return packing.scales_offset + panel * int64_t{packing.scale_panel_bytes};
}

template <class Packing>
__device__ int64_t factor_offset(const Packing& packing, int row) {
  return packing.factors_offset + row * int64_t{packing.factor_bytes};
}

template <class Packing>
__device__ float load_factor(const Packing& packing, const uint8_t* matrix, int row) {
  if (packing.format == WeightFormat::kInt4) return 1.0f;
  return load_float(matrix + factor_offset(packing, row),
                    packing.format == WeightFormat::kNvfp4 ? FloatType::kFloat32 : FloatType::kBfloat16);
}

// Half of a tile's weights.
struct WeightRun {
  const uint8_t* matrix;
  int first_row;
};

// The experts are the inner batch axis.
template <class Args>
__device__ WeightRun half_of(const Args& args, const Work& work, int half) {
  const auto& loader = args.loader;
  return {(half ? loader.weights[1] : loader.weights[0]) + work.inner_batch * loader.packing.matrix_bytes,
          work.col * loader.row_step + half * loader.half_distance};
}

// 2^(byte - 127). The first is a subnormal, and the last is NaN.
__device__ inline float widen_e8m0(uint32_t byte) {
  return __uint_as_float(byte << 23 | (byte == 0 || byte == 255) << 22);
}

}  // namespace tw
