"""From a tensor map's description to what the C launcher hands the driver."""

from __future__ import annotations

from typing import Any

from tilewright.core import map_rules
from tilewright.core.arguments import MapSpec
from tilewright.hardware import Gpu
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import Device

MAP_BYTES = 128

# But for tf32, TMA only moves bits, and zero fill is the same for every type.
_BITS = {
    1: lib.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: lib.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: lib.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: lib.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}
_FLOATS = {
    "float16": lib.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    "bfloat16": lib.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    "float32": lib.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    "float64": lib.CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
}
_SWIZZLES = {
    (0, 16): lib.CU_TENSOR_MAP_SWIZZLE_NONE,
    (32, 16): lib.CU_TENSOR_MAP_SWIZZLE_32B,
    (64, 16): lib.CU_TENSOR_MAP_SWIZZLE_64B,
    (128, 16): lib.CU_TENSOR_MAP_SWIZZLE_128B,
    (128, 32): lib.CU_TENSOR_MAP_SWIZZLE_128B_ATOM_32B,
}
_INTERLEAVES = {
    0: lib.CU_TENSOR_MAP_INTERLEAVE_NONE,
    16: lib.CU_TENSOR_MAP_INTERLEAVE_16B,
    32: lib.CU_TENSOR_MAP_INTERLEAVE_32B,
}
_L2_PROMOTIONS = {
    0: lib.CU_TENSOR_MAP_L2_PROMOTION_NONE,
    64: lib.CU_TENSOR_MAP_L2_PROMOTION_L2_64B,
    128: lib.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    256: lib.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}
_WIDE_MODES = {"w": lib.CU_TENSOR_MAP_IM2COL_WIDE_MODE_W, "w128": lib.CU_TENSOR_MAP_IM2COL_WIDE_MODE_W128}
_EVERY_ELEMENT = (1,) * map_rules.MAX_RANK

_LAST_FAULTY_DRIVER, _ANY_DRIVER, _BLACKWELL = 13030, (1 << 31) - 1, (10, 0)


def last_faulty_driver(gpu: Gpu) -> int:
    """Drivers up to CUDA 13.3 are reported to mis-encode the maps of small tensors, and Blackwell faults.

    No later driver is known to be mended, so Blackwell's maps are repaired whatever the driver.
    """
    return _ANY_DRIVER if gpu.capability >= _BLACKWELL else _LAST_FAULTY_DRIVER


def needs_repair(device: Device) -> bool:
    return device.cuda_version <= last_faulty_driver(device.gpu)


def describe(field: int, spec: MapSpec, repair: bool) -> dict[str, Any]:
    """A tw_map, for the argument at that offset."""
    map_rules.checked(spec)
    described = {
        "field": field,
        "address": spec.address,
        "mode": lib.TW_TILED,
        "rank": len(spec.extents),
        "interleave": _INTERLEAVES[spec.interleave_bytes],
        "swizzle": _SWIZZLES[spec.swizzle_bytes, spec.swizzle_atom_bytes],
        "l2_promotion": _L2_PROMOTIONS[spec.l2_prefetch_bytes],
        "extents": spec.extents,
        "strides": spec.byte_strides,
        "box": spec.box,
        "element_strides": spec.element_strides or _EVERY_ELEMENT,
        "repair": repair,
    }
    described["data_type"], described["fill"] = _type_and_fill(spec)
    if spec.im2col:
        lower, upper, wide = spec.im2col
        described |= {"mode": lib.TW_IM2COL, "lower": lower, "upper": upper}
        if wide:
            described |= {"mode": lib.TW_IM2COL_WIDE, "wide_mode": _WIDE_MODES[wide]}
    return described


def encode(spec: MapSpec, address: int, device: Device) -> bytes:
    """As a launch would encode it, were the array in the spec's slot at that address."""
    room = ffi.new("char[]", 2 * MAP_BYTES)
    aligned = room + -int(ffi.cast("uintptr_t", room)) % MAP_BYTES
    described = ffi.new("tw_map*", describe(0, spec, needs_repair(device)))
    with device.current():
        status = lib.tw_encode(described, [address] * lib.TW_MAX_SLOTS, aligned)
    driver.check(status, "encoding a tensor map")
    return bytes(ffi.buffer(aligned, MAP_BYTES))


def _type_and_fill(spec: MapSpec) -> tuple[int, int]:
    if spec.nan_fill:
        return _FLOATS[spec.nan_fill.name], lib.CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
    data_type = lib.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 if spec.tf32 else _BITS[spec.element_bytes]
    return data_type, lib.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
