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
  require(mode <= CU_TENSOR_MAP_SWIZZLE_128B, CUDA_ERROR_NOT_SUPPORTED,
          "swizzles with atoms wider than 16 bytes are not emulated");
  return mode == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << mode;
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

void set_box(TensorMap& map, const cuuint32_t* box, const cuuint32_t* element_strides) {
  for (int axis = 0; axis < map.rank; ++axis) {
    require_value(box[axis] >= 1 && box[axis] <= 256, "the box's side on axis ", axis, " is ", box[axis],
                  "; it must be from 1 to 256");
    require_value(element_strides[axis] >= 1 && element_strides[axis] <= 8, "the element stride of axis ",
                  axis, " is ", element_strides[axis], "; it must be from 1 to 8");
    map.box[axis] = box[axis];
    map.element_strides[axis] = element_strides[axis];
  }
  if (map.interleave_bytes) return;

  map.element_strides[0] = 1;  // TMA ignores it
  const unsigned row_bytes = box[0] * map.element_bytes, swizzle = map.swizzle_bytes;
  require_value(row_bytes % 16 == 0, "the box's inner side is ", row_bytes,
                " bytes; it must be a multiple of 16");
  require_value(!swizzle || row_bytes <= swizzle, "the box's inner side is ", row_bytes,
                " bytes; it must fit the swizzle's ", swizzle);
}

void write(CUtensorMap* destination, const TensorMap& map) {
  std::memset(static_cast<void*>(destination), 0, sizeof(CUtensorMap));
  std::memcpy(static_cast<void*>(destination), &map, sizeof(map));
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* destination, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return api([&] {
    check_destination(destination);
    require_value(extents && (strides || rank == 1) && box && element_strides, "a pointer argument is null");
    require_value(rank >= 1 && rank <= TensorMap::kMaxRank, "the rank is ", rank, "; it must be from 1 to 5");
    require_value(static_cast<unsigned>(promotion) <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  "unknown L2 promotion");
    require_value(static_cast<unsigned>(fill) <= CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA,
                  "unknown fill");

    const Element element = element_of(type);
    TensorMap map;
    std::memset(&map, 0, sizeof(map));  // the padding too, so that equal maps have equal bytes
    map.magic = TensorMap::kMagic;
    map.rank = rank;
    map.type = element.type;
    map.element_bytes = element.bytes;
    map.swizzle_bytes = swizzle_bytes(swizzle);
    map.interleave_bytes = interleave_bytes(interleave);
    map.nan_fill = fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    require_value(!map.nan_fill || element.floating, "only a floating-point type can be filled with NaN");
    require_value(!map.interleave_bytes || rank >= 3, "an interleaved tensor must have a rank of 3 or more");
    require_value(map.interleave_bytes != 32 || map.swizzle_bytes == 32,
                  "the 32-byte interleave needs the 32-byte swizzle");

    set_address(map, address);
    set_tensor(map, extents, strides);
    set_box(map, box, element_strides);
    write(destination, map);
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
