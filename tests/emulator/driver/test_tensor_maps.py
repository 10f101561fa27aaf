"""Each rule that cuda.h gives for cuTensorMapEncodeTiled, just inside and just outside."""

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p

import pytest
from cuda.bindings import driver as cu

from emulator.api import hooks
from tests.emulator.driver.client import fails, in_thread, ok, start

UINT16, FLOAT16, PACKED = 1, 6, 13
ROOM = ctypes.create_string_buffer(512)
ALIGNED = (ctypes.addressof(ROOM) + 127) // 128 * 128
VALID = {
    "dtype": FLOAT16,
    "rank": 3,
    "address": 4096,
    "extents": (64, 8, 2, 1, 1),
    "strides": (128, 1024, 2048, 2048),
    "box": (16, 8, 1, 1, 1),
    "steps": (1, 1, 1, 1, 1),
    "interleave": 0,
    "swizzle": 0,
    "promotion": 0,
    "fill": 0,
}


def encode(offset=0, **changes):
    """Through ctypes, since cuda-python would not pass most of the bad values."""
    kinds = {"extents": c_uint64 * 6, "strides": c_uint64 * 6, "box": c_uint32 * 6, "steps": c_uint32 * 6}
    values = VALID | changes
    values |= {name: kind(*values[name]) for name, kind in kinds.items()}
    values["address"] = c_void_p(values["address"])
    result = hooks().library.cuTensorMapEncodeTiled(c_void_p(ALIGNED + offset), *values.values())
    return (cu.CUresult(result),)


@pytest.mark.parametrize(
    ("allowed", "refused", "cause"),
    [
        ({"offset": 64}, {"offset": 32}, "aligned to 64"),
        ({}, {"dtype": 16}, "data type"),
        ({"rank": 1}, {"rank": 0}, "rank is 0"),
        ({"rank": 5}, {"rank": 6}, "rank is 6"),
        ({"interleave": 1}, {"rank": 2}, "rank of 3"),
        ({"address": 4096 + 16}, {"address": 4096 + 8}, "multiple of 16"),
        ({"interleave": 2, "swizzle": 1}, {"address": 4096 + 16}, "multiple of 32"),
        ({"extents": (1, 1, 1)}, {"extents": (1, 1, 0)}, "extent of axis 2"),
        ({"extents": (2**32, 1, 1)}, {"extents": (2**32 + 1, 1, 1)}, "extent of axis 0"),
        ({"strides": (144, 2048)}, {"strides": (136, 2048)}, "stride of axis 1"),
        ({"strides": (128, 2**40 - 16)}, {"strides": (128, 2**40)}, "stride of axis 2"),
        ({"interleave": 2, "swizzle": 1}, {"strides": (144, 2048)}, "multiple of 32"),
        ({"box": (8, 256, 1)}, {"box": (8, 257, 1)}, "side on axis 1"),
        ({"box": (8, 1, 1)}, {"box": (8, 1, 0)}, "side on axis 2"),
        ({"box": (4, 1, 1), "interleave": 1}, {"interleave": 0}, "multiple of 16"),
        ({"steps": (1, 8, 1)}, {"steps": (1, 9, 1)}, "element stride of axis 1"),
        ({"steps": (2, 1, 1)}, {"steps": (0, 1, 1)}, "element stride of axis 0"),
        ({}, {"interleave": 3}, "interleave"),
        ({"swizzle": 1, "box": (16, 8, 1)}, {"box": (24, 8, 1)}, "swizzle's 32"),
        ({"swizzle": 2, "box": (32, 8, 1)}, {"box": (40, 8, 1)}, "swizzle's 64"),
        ({"swizzle": 3, "box": (64, 8, 1)}, {"box": (72, 8, 1)}, "swizzle's 128"),
        ({"interleave": 2, "swizzle": 1}, {"swizzle": 2}, "32-byte swizzle"),
        ({}, {"swizzle": 7}, "swizzle"),
        ({"promotion": 3}, {"promotion": 4}, "promotion"),
        ({"fill": 1}, {"fill": 2}, "fill"),
        ({"fill": 1}, {"dtype": UINT16}, "floating-point"),
    ],
)
def test_rule(allowed, refused, cause):
    start()
    ok(encode(**allowed))
    fails(encode(**(allowed | refused)), "INVALID_VALUE", cause)


def test_what_is_valid_but_not_emulated_says_so():
    start()
    fails(encode(dtype=PACKED), "NOT_SUPPORTED", "not emulated")
    fails(encode(swizzle=5), "NOT_SUPPORTED", "not emulated")


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_wide_maps_and_32_byte_atoms_need_blackwell(gpu):
    start(gpus=gpu)
    axes = [(c_uint64 * 3)(64, 8, 2), (c_uint64 * 2)(128, 1024)]
    column, steps, swizzle = (0, 0, 64, 8), (c_uint32 * 3)(1, 1, 1), 3
    wide = hooks().library.cuTensorMapEncodeIm2colWide(
        c_void_p(ALIGNED), FLOAT16, 3, c_void_p(4096), *axes, *column, steps, 0, 0, swizzle, 0, 0
    )
    hooks().take_fault()
    assert cu.CUresult(wide).name == ("CUDA_SUCCESS" if gpu == "b200" else "CUDA_ERROR_NOT_SUPPORTED")
    if gpu == "b200":
        ok(encode(swizzle=4))
    else:
        fails(encode(swizzle=4), "INVALID_VALUE", "10.0")


def test_encoding_needs_a_current_context_of_hopper_or_later():
    start(gpus="a100")
    fails(in_thread(encode), "INVALID_CONTEXT")
    fails(encode(), "NOT_SUPPORTED", "9.0")


def test_replacing_the_address_is_the_same_as_encoding_anew():
    start()
    ok(encode(address=8192))
    expected = ctypes.string_at(ALIGNED, 128)
    ok(encode())
    assert ctypes.string_at(ALIGNED, 128) != expected
    tensor_map = cu.CUtensorMap(_ptr=ALIGNED)
    ok(cu.cuTensorMapReplaceAddress(tensor_map, 8192))
    assert ctypes.string_at(ALIGNED, 128) == expected
    fails(cu.cuTensorMapReplaceAddress(tensor_map, 8200), "INVALID_VALUE")
