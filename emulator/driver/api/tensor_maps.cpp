// Encoding tensor maps, under every rule that cuda.h states.
#include <cstring>

#include "core/tensor_map.h"
#include "driver/driver.h"

using namespace emulator;
using namespace emulator::driver;

namespace {

struct Element {
  ElementType type;
  uint8_t bytes;
  bool floating;
};

Element element_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return {ElementType::kU8, 1, false};
    case CU_TENSOR_MAP_DATA_TYPE_UINT16: return {ElementType::kU16, 2, false};
    case CU_TENSOR_MAP_DATA_TYPE_UINT32: return {ElementType::kU32, 4, false};
    case CU_TENSOR_MAP_DATA_TYPE_INT32: return {ElementType::kS32, 4, false};
    case CU_TENSOR_MAP_DATA_TYPE_UINT64: return {ElementType::kU64, 8, false};
    case CU_TENSOR_MAP_DATA_TYPE_INT64: return {ElementType::kS64, 8, false};
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16: return {ElementType::kF16, 2, true};
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return {ElementType::kF32, 4, true};
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return {ElementType::kF64, 8, true};
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return {ElementType::kBf16, 2, true};
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32: return {ElementType::kTf32, 4, true};
    default:
      require_value(static_cast<unsigned>(type) <= CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B,
                    "unknown data type");
      fail(CUDA_ERROR_NOT_SUPPORTED, "packed and flush-to-zero data types are not emulated");
  }
}

uint8_t swizzle_bytes(CUtensorMapSwizzle swizzle) {
  const auto mode = static_cast<unsigned>(swizzle);
  require_value(mode <= CU_TENSOR_MAP_SWIZZLE_128B_ATOM_64B, "unknown swizzle");
  require(mode <= CU_TENSOR_MAP_SWIZZLE_128B_ATOM_32B, CUDA_ERROR_NOT_SUPPORTED,
          "swizzles with flipped or 64-byte atoms are not emulated");
  if (mode != CU_TENSOR_MAP_SWIZZLE_128B_ATOM_32B) return mode == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << mode;
  require_value(current_context().device->gpu.major >= 10, "32-byte atoms need compute capability 10.0");
  return 128;
}

uint8_t interleave_bytes(CUtensorMapInterleave interleave) {
  require_value(static_cast<unsigned>(interleave) <= CU_TENSOR_MAP_INTERLEAVE_32B, "unknown interleave");
  return 16 * interleave;
}

// Of the address and of each stride.
unsigned alignment(const TensorMap& map) { return map.interleave_bytes == 32 ? 32 : 16; }

void check_destination(const CUtensorMap* destination) {
  const Gpu& gpu = current_context().device->gpu;
  require(gpu.major >= 9, CUDA_ERROR_NOT_SUPPORTED, "tensor maps need compute capability 9.0");
  require_value(destination && reinterpret_cast<uintptr_t>(destination) % 64 == 0,
                "the CUtensorMap must be aligned to 64 bytes");
}

void set_address(TensorMap& map, const void* address) {
  map.address = reinterpret_cast<uint64_t>(address);
  require_value(address && map.address % alignment(map) == 0, "the address is ", address,
                "; it must be a multiple of ", alignment(map), " and not null");
}

// cuda.h also pictures each stride as covering the axes before it, but gives that as a layout and not as a
// rule: CUTLASS passes strides that do not.
void set_tensor(TensorMap& map, const cuuint64_t* extents, const cuuint64_t* strides) {
  for (int axis = 0; axis < map.rank; ++axis) {
    require_value(extents[axis] >= 1 && extents[axis] <= uint64_t{1} << 32, "the extent of axis ", axis,
                  " is ", extents[axis], "; it must be from 1 to 2^32");
    map.last_index[axis] = extents[axis] - 1;
    if (axis == 0) continue;
    const uint64_t stride = map.strides[axis - 1] = strides[axis - 1];
    require_value(stride % alignment(map) == 0 && stride < uint64_t{1} << 40, "the stride of axis ", axis,
                  " is ", stride, " bytes; it must be a multiple of ", alignment(map), " under 2^40");
  }
}

void set_element_strides(TensorMap& map, const cuuint32_t* element_strides) {
  for (int axis = 0; axis < map.rank; ++axis) {
    require_value(element_strides[axis] >= 1 && element_strides[axis] <= 8, "the element stride of axis ",
                  axis, " is ", element_strides[axis], "; it must be from 1 to 8");
    map.element_strides[axis] = element_strides[axis];
  }
  if (!map.interleave_bytes) map.element_strides[0] = 1;  // TMA ignores it
}

// cuda.h asks for whole chunks of tiled maps only; the PTX manual asks for them of every box.
void check_rows(const TensorMap& map) {
  if (map.interleave_bytes) return;
  const unsigned row_bytes = map.box[0] * map.element_bytes, swizzle = map.swizzle_bytes;
  require_value(row_bytes % 16 == 0, "the box's inner side is ", row_bytes,
                " bytes; it must be a multiple of 16");
  require_value(!swizzle || row_bytes <= swizzle, "the box's inner side is ", row_bytes,
                " bytes; it must fit the swizzle's ", swizzle);
}

void set_box(TensorMap& map, const cuuint32_t* box) {
  require_value(box, "a pointer argument is null");
  for (int axis = 0; axis < map.rank; ++axis) {
    require_value(box[axis] >= 1 && box[axis] <= 256, "the box's side on axis ", axis, " is ", box[axis],
                  "; it must be from 1 to 256");
    map.box[axis] = box[axis];
  }
  check_rows(map);
}

// cuda.h lists the corners as D, H, W. CUTLASS and Triton both pass W first.
void set_column(TensorMap& map, const int* lower, const int* upper, unsigned channels, unsigned pixels) {
  require_value(lower && upper, "a pointer argument is null");
  require_value(map.rank >= 3, "an im2col tensor must have a rank of 3 or more");
  const int limit = 1 << (map.corner_bits() - 1);
  for (int corner = 0; corner < map.corner_count(); ++corner) {
    for (const int value : {lower[corner], upper[corner]}) {
      require_value(value >= -limit && value < limit, "a corner is ", value, "; it must be from ", -limit,
                    " to ", limit - 1);
    }
    map.lower[corner] = lower[corner];
    map.upper[corner] = upper[corner];
    require_value(lower[corner] <= map.last_base(corner), "the bounding box is empty");
  }
  require_value(channels >= 1 && channels <= 256, "there are ", channels, " channels; 1 to 256 fit");
  require_value(pixels >= 1 && pixels <= 1024, "there are ", pixels, " pixels; 1 to 1024 fit");
  map.box[0] = channels;
  map.box[1] = pixels;
  check_rows(map);
}

// The arguments that every mode takes.
struct Common {
  CUtensorMapDataType type;
  cuuint32_t rank;
  void* address;
  const cuuint64_t *extents, *strides;
  const cuuint32_t* element_strides;
  CUtensorMapInterleave interleave;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion;
  CUtensorMapFloatOOBfill fill;
};

void set_common(TensorMap& map, MapMode mode, const Common& given) {
  require_value(given.extents && (given.strides || given.rank == 1) && given.element_strides,
                "a pointer argument is null");
  require_value(given.rank >= 1 && given.rank <= TensorMap::kMaxRank, "the rank is ", given.rank,
                "; it must be from 1 to 5");
  require_value(static_cast<unsigned>(given.promotion) <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                "unknown L2 promotion");
  require_value(static_cast<unsigned>(given.fill) <= CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA,
                "unknown fill");

  const Element element = element_of(given.type);
  std::memset(&map, 0, sizeof(map));  // the padding too, so that equal maps have equal bytes
  map.magic = TensorMap::kMagic;
  map.mode = mode;
  map.rank = given.rank;
  map.type = element.type;
  map.element_bytes = element.bytes;
  map.swizzle_bytes = swizzle_bytes(given.swizzle);
  map.atom_bytes = given.swizzle == CU_TENSOR_MAP_SWIZZLE_128B_ATOM_32B ? 32 : 16;
  map.interleave_bytes = interleave_bytes(given.interleave);
  map.nan_fill = given.fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  require_value(!map.nan_fill || element.floating, "only a floating-point type can be filled with NaN");
  require_value(!map.interleave_bytes || map.rank >= 3,
                "an interleaved tensor must have a rank of 3 or more");
  require_value(map.interleave_bytes != 32 || map.swizzle_bytes == 32,
                "the 32-byte interleave needs the 32-byte swizzle");

  set_address(map, given.address);
  set_tensor(map, given.extents, given.strides);
  set_element_strides(map, given.element_strides);
}

void write(CUtensorMap* destination, const TensorMap& map) {
  std::memset(static_cast<void*>(destination), 0, sizeof(CUtensorMap));
  std::memcpy(static_cast<void*>(destination), &map, sizeof(map));
}

template <class SetBox>
CUresult encode(CUtensorMap* destination, MapMode mode, const Common& given, SetBox set_box) {
  return api([&] {
    check_destination(destination);
    TensorMap map;
    set_common(map, mode, given);
    set_box(map);
    write(destination, map);
  });
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* destination, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const Common common{type,       rank,    address,   extents, strides, element_strides,
                      interleave, swizzle, promotion, fill};
  return encode(destination, MapMode::kTiled, common, [&](TensorMap& map) { set_box(map, box); });
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* destination, CUtensorMapDataType type, cuuint32_t rank,
                                 void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                 const int* lower, const int* upper, cuuint32_t channels, cuuint32_t pixels,
                                 const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                 CUtensorMapFloatOOBfill fill) {
  const Common common{type,       rank,    address,   extents, strides, element_strides,
                      interleave, swizzle, promotion, fill};
  return encode(destination, MapMode::kIm2col, common,
                [&](TensorMap& map) { set_column(map, lower, upper, channels, pixels); });
}

CUresult cuTensorMapEncodeIm2colWide(CUtensorMap* destination, CUtensorMapDataType type, cuuint32_t rank,
                                     void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                     int lower, int upper, cuuint32_t channels, cuuint32_t pixels,
                                     const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                     CUtensorMapIm2ColWideMode mode, CUtensorMapSwizzle swizzle,
                                     CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const Common common{type,       rank,    address,   extents, strides, element_strides,
                      interleave, swizzle, promotion, fill};
  const bool has_128 = mode == CU_TENSOR_MAP_IM2COL_WIDE_MODE_W128;
  return encode(destination, has_128 ? MapMode::kWide128 : MapMode::kWide, common, [&](TensorMap& map) {
    require(current_context().device->gpu.major >= 10, CUDA_ERROR_NOT_SUPPORTED,
            "wide im2col maps need compute capability 10.0");
    require_value(has_128 || mode == CU_TENSOR_MAP_IM2COL_WIDE_MODE_W, "unknown wide mode");
    require_value(map.swizzle_bytes >= 64, "a wide im2col map needs the 64- or 128-byte swizzle");
    require_value(!map.interleave_bytes, "a wide im2col map cannot be interleaved");  // says the PTX manual
    set_column(map, &lower, &upper, channels, has_128 ? 128 : pixels);
  });
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* destination, void* address) {
  return api([&] {
    check_destination(destination);
    TensorMap map;
    std::memcpy(&map, static_cast<const void*>(destination), sizeof(map));
    require_value(map.magic == TensorMap::kMagic, "the tensor map was never encoded");
    set_address(map, address);
    write(destination, map);
  });
}
