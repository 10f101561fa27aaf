"""Checkpoints become weights with the values that their formats define, or get an error that says why not."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.ops.quantized_weight import checkpoints
from tests.ops.quantized_weight.checkpoints import E4M3, FORMATS, random_shape
from tests.ops.support import get, put, rounded

Weight = tw.QuantizedWeight


def assert_holds(weight, values, dtype="float32"):
    assert weight.shape == values.shape
    assert_array_equal(get(weight.dequantize(dtype)), rounded(values.astype(np.float32), dtype))


def test_every_format_keeps_its_values(device):
    for seed, format in enumerate(FORMATS * 2):
        rng = np.random.default_rng(seed)
        checkpoint = format(rng, (*[3] * (seed >= len(FORMATS)), *random_shape(rng, format, 150, 300)))
        assert_holds(checkpoint.load(device), checkpoint.values, ("float32", "float16", "bfloat16")[seed % 3])


@pytest.mark.parametrize("format", [checkpoints.awq, checkpoints.gptq, checkpoints.asymmetric])
@pytest.mark.parametrize(
    ("group", "k"), [(16, 48), (32, 160), (64, 192), (128, 256), (None, 200), (128, 328)]
)
def test_each_group_size_and_a_last_group_that_is_short(format, group, k):
    checkpoint = format(np.random.default_rng(0), (24, k), group)
    assert_holds(getattr(Weight, checkpoint.constructor)(*checkpoint.arrays), checkpoint.values)


@pytest.mark.parametrize("format", FORMATS)
def test_it_takes_no_more_room_than_the_checkpoint(format):
    checkpoint = format(np.random.default_rng(0), (128, 2048))
    weight = getattr(Weight, checkpoint.constructor)(*checkpoint.arrays)
    assert weight.nbytes <= 1.05 * sum(array.nbytes for array in checkpoint.arrays)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 1, 1), (2, 20), (2, 20, 1)])
def test_one_scale_for_all_for_each_expert_or_for_each_row(shape):
    rng = np.random.default_rng(0)
    scale = rng.uniform(1, 2, shape).astype(np.float32)
    full = scale.astype(np.float64).reshape(*shape, *[1] * (3 - len(shape)))
    codes = rng.standard_normal((2, 20, 32)).astype(E4M3)
    assert_holds(Weight.from_fp8(codes, scale), codes.astype(np.float64) * full)
    blocks, scales = np.full((2, 20, 16), 0x77, np.uint8), np.full((2, 20, 2), 2, E4M3)
    assert_holds(Weight.from_nvfp4(blocks, scales, scale), np.full(codes.shape, 12) * full)


def test_fp8_takes_a_number_and_e8m0():
    codes = np.full((130, 130), 3, E4M3)
    assert_holds(Weight.from_fp8(codes, 0.5), np.full(codes.shape, 1.5))
    powers = np.array([[0, 1], [2, -3]])
    values = (3 * 2.0**powers).repeat(128, 0).repeat(128, 1)[:130, :130]
    assert_holds(Weight.from_fp8(codes, (powers + 127).astype(np.uint8)), values)


# With the largest error, as a share of the largest weight of a group.
@pytest.mark.parametrize(
    ("format", "group_size", "group", "share"),
    [
        ("int4", 32, 32, 1 / 14),
        ("int4", None, 256, 1 / 14),
        ("mxfp4", 128, 32, 1 / 5),
        ("nvfp4", 128, 16, 1 / 5.5),
        ("fp8", None, 256, 1 / 28),
    ],
)
def test_quantize_rounds_to_nearest(device, format, group_size, group, share):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((2, 19, 256)) * 2.0 ** rng.integers(-6, 6, (2, 19, 1))
    values[0, 3], values[1, 4, :32] = 0, 0
    values = rounded(values, "bfloat16")
    weight = Weight.quantize(put(values, device, "bfloat16"), format, group_size=group_size)
    errors, sizes = (
        abs(one).reshape(-1, group).max(1) for one in (get(weight.dequantize()) - values, values)
    )
    assert weight.format == format and (errors <= share * sizes).all() and errors.max() > 0


def test_quantize_gives_fp8_a_scale_for_each_block():
    largest = np.array([[1, 2.0**-20], [2.0**20, 3]]).repeat(128, 0).repeat(128, 1)[:130, :200]
    values = (np.random.default_rng(0).uniform(-1, 1, largest.shape) * largest).astype(np.float32)
    assert (abs(get(Weight.quantize(values, "fp8").dequantize()) - values) <= largest / 28).all()


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


def halves(*shape):
    return zeros(*shape, dtype=np.float16)


def octets(*shape):
    return zeros(*shape, dtype=np.uint8)


GPTQ = zeros(32, 16), zeros(2, 2), halves(2, 16)


@pytest.mark.parametrize(
    ("constructor", "arguments", "message"),
    [
        (
            "from_awq",
            (octets(256, 2), *GPTQ[1:]),
            "qweight is uint8 (256, 2); in AWQ it must be int32 [K, N/8]",
        ),
        (
            "from_awq",
            GPTQ,
            "scales is float16 (2, 16); in AWQ it must be float16 or bfloat16 or float32 [K/G, N]",
        ),
        ("from_awq", (zeros(256, 2), zeros(2, 16), GPTQ[2]), "qzeros is int32 (2, 16); in AWQ it must be"),
        (
            "from_awq",
            (zeros(512, 2), *GPTQ[1:]),
            "a group size of 256; in AWQ it must be 16, 32, 64, 128 or a",
        ),
        ("from_awq", (zeros(192, 2), *GPTQ[1:]), "a group size of 96"),
        ("from_awq", (zeros(0, 2), *GPTQ[1:]), "qweight is (0, 2); AWQ weights cannot be empty"),
        ("from_gptq", (*GPTQ[:2], zeros(2, 16)), "scales is int32 (2, 16); in GPTQ it must be float16"),
        ("from_gptq", (*GPTQ, zeros(255)), "g_idx is int32 (255,); in GPTQ it must be int32 or int64 [K]"),
        (
            "from_gptq",
            (*GPTQ, np.arange(256) % 2),
            "g_idx is 1 at k = 1; GPTQ's groups must be in order, k // 128",
        ),
        (
            "from_compressed_tensors",
            (zeros(16, 32), halves(2, 16)),
            "weight_scale is float16 (2, 16); in compressed",
        ),
        (
            "from_compressed_tensors",
            (zeros(16, 32), halves(16, 2), zeros(16, 2)),
            "weight_zero_point is int32 (16, 2)",
        ),
        (
            "from_mxfp4",
            (octets(16, 32), octets(16, 2)),
            "blocks is uint8 (16, 32); in MXFP4 it must be uint8 [N, K/32, 16]",
        ),
        (
            "from_mxfp4",
            (octets(16, 2, 16), halves(16, 2)),
            "scales is float16 (16, 2); in MXFP4 it must be uint8",
        ),
        (
            "from_nvfp4",
            (octets(16, 16), octets(16, 2), 1.0),
            "weight_scale is uint8 (16, 2); in NVFP4 it must be float8",
        ),
        (
            "from_nvfp4",
            (octets(16, 16), zeros(16, 2, dtype=E4M3), halves(1)),
            "global_scale is float16 (1,); in NVFP4",
        ),
        (
            "from_fp8",
            (halves(16, 16), 1.0),
            "weight is float16 (16, 16); in fp8 it must be float8_e4m3fn [N, K]",
        ),
        (
            "from_fp8",
            (zeros(256, 384, dtype=E4M3), halves(3, 2)),
            "(256,) for rows, or (2, 3) for blocks of 128x128",
        ),
        ("quantize", (halves(16, 128), "int8"), "'int8'"),
        ("quantize", (halves(16, 40), "mxfp4"), "32"),
        ("quantize", (halves(128), "int4"), "weight is"),
    ],
)
def test_errors_name_the_array_and_what_was_expected(constructor, arguments, message):
    with pytest.raises((tw.ShapeError, tw.UnsupportedError), match=re.escape(message)):
        getattr(Weight, constructor)(*arguments)


def test_a_g_idx_in_order_is_taken_and_settles_a_short_last_group():
    checkpoint = checkpoints.gptq(np.random.default_rng(0), (8, 192), 128)
    assert_holds(Weight.from_gptq(*checkpoint.arrays, np.arange(192) // 128), checkpoint.values)
