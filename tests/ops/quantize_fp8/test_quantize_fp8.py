import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.ops.support import Scattered, get, ones, put
from tilewright.core.kernel import Workspace
from tilewright.core.layout import Layout
from tilewright.core.lowering import Operand
from tilewright.core.matrices import as_matrices
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.fp8 import quantize_into
from tilewright.gemm.fp8.quantize import Quantize
from tilewright.hardware import GPUS
from tilewright.ops.quantize_fp8 import QUANTIZE_FP8, quantize_fp8
from tilewright.runtime import library

FP8 = "float8_e4m3fn"
DTYPES = ("float16", "bfloat16", "float32")


def assert_quantizes(tensor, scales):
    """Bit for bit as a division in float32, so even a zero keeps its sign."""
    x, (codes, scale) = tensor.numpy().astype(np.float32), quantize_fp8(tensor, scales=scales)
    width = 128 if scales == "block" else x.shape[-1]
    largest = np.maximum.reduceat(abs(x), np.arange(0, x.shape[-1], width), axis=-1)
    expected = np.maximum(largest / np.float32(448), np.float32(2.0**-100))
    assert_array_equal(scale.numpy(), expected, strict=True)
    quotients = x / expected.repeat(width, axis=-1)[..., : x.shape[-1]]
    codes = codes.numpy()
    assert_array_equal(codes.view(np.uint8), quotients.astype(codes.dtype).view(np.uint8), strict=True)


@pytest.mark.parametrize("scales", ["block", "row"])
def test_random_shapes_and_strides(device, scales):
    for seed in range(18):
        rng = np.random.default_rng(seed)
        leading = rng.integers(1, 4, seed % 6)
        k, dtype = rng.choice([1, 8, 127, 128, 132, 264, 1000]), rng.choice(DTYPES)
        x = rng.standard_normal((*leading, k)) * 2.0 ** rng.integers(-12, 12, (*leading, 1))
        assert_quantizes(Scattered(rng, x, device, dtype, tidy=seed >= 6).tensor, scales)
        assert_quantizes(put(x, device, dtype), scales)


@pytest.mark.parametrize(
    ("shape", "scales"), [((3, 40000), "row"), ((150, 2048), "row"), ((150, 2048), "block")]
)
def test_long_rows_and_many(device, shape, scales):
    x = np.random.default_rng(0).standard_normal(shape)
    x[1, -1], x[2, 0] = 9, -9
    assert_quantizes(put(x, device, "bfloat16"), scales)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ties_and_the_ends_of_the_range(device, dtype):
    """The quotients lie on or next to the midpoints between codes, under scales that are no power of two."""
    codes = np.arange(127, dtype=np.uint8).view(put(0, device, FP8).numpy().dtype).astype(np.float64)
    midpoints = np.concatenate([(codes[1:] + codes[:-1]) / 2, [-0.0, 448]])
    factors = [*range(1, 40, 2), 2.0**-30, *([2.0**-120, 2.0**-135, 2.0**119] if dtype != "float16" else [])]
    scales = np.concatenate([factors, np.random.default_rng(0).uniform(1, 2, 40)])
    assert_quantizes(put(np.outer(scales, midpoints), device, dtype), "block")


def test_zeros_and_an_outlier_then_a_product(device):
    codes, scale = quantize_fp8(put([[0] * 128 + [896] + [1] * 127], device))
    assert_array_equal(get(codes), [[0] * 128 + [448] + [0.5] * 127])
    assert_array_equal(get(scale), [[2.0**-100, 2]])
    b, scale_b = ones((8, 256), device, FP8).T, ones((2, 1), device, "float32")
    assert_array_equal(get(tw.scaled_matmul(codes, b, scale, scale_b, out_dtype="float32")), [[1023] * 8])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [264, 263])
def test_nan_and_infinity_spoil_only_what_shares_their_scale(device, dtype, k):
    x = np.full((4, k), 448.0)
    x[:3, 131] = np.nan, np.inf, -np.inf
    for scales, spoilt, cols in (("block", 1, slice(128, 256)), ("row", 0, slice(None))):
        codes, scale = map(get, quantize_fp8(put(x, device, dtype), scales=scales))
        assert np.isnan(codes[:3, cols]).all() and np.isnan(scale[:3, spoilt]).all()
        codes[:3, cols], scale[:3, spoilt] = 448, 1
        assert (codes == 448).all() and (scale == 1).all()


def test_empty_sizes(device):
    for shape, scales, expected in (
        ((0, 200), "block", (0, 2)),
        ((3, 0), "block", (3, 0)),
        ((3, 0), "row", (3, 1)),
    ):
        codes, scale = quantize_fp8(ones(shape, device), scales=scales)
        assert codes.shape == shape
        assert_array_equal(get(scale), np.full(expected, 2.0**-100), strict=True)


@pytest.mark.parametrize(("m", "k", "scales"), [(1, 7168, "block"), (70, 7168, "block"), (5, 28672, "row")])
def test_x_is_read_once(device, emulator, m, k, scales):
    quantize_fp8(ones((m, k), device), scales=scales)
    assert emulator.take_launches()[-1].global_bytes_read == 2 * m * k


@pytest.mark.parametrize("scales", ["block", "row"])
@pytest.mark.parametrize("tokens", [1, 16, 64, 256, 8192])
def test_the_work_is_spread_before_any_thread_takes_more(scales, tokens):
    gpu, call = GPUS["h100"], QUANTIZE_FP8.describe(Layout.dense(BFLOAT16, (tokens, 4096)), scales=scales)
    (launch,) = Quantize(library.shipped().archs[0]).launches(*call.lower().problems, gpu, Workspace(0))
    assert launch.blocks >= min(tokens, gpu.sms)


def test_codes_in_scratch_start_each_row_on_16_bytes_and_skip_repeats():
    scratch = Workspace(1)
    for choice_stride, choices in ((200, 3), (0, 1)):
        x = as_matrices(Operand("x", 0, Layout(BFLOAT16, (5, 3, 200), (600, choice_stride, 1))))
        problem = quantize_into(scratch, x, True, (3, 1))
        assert problem.codes.has_vectors and problem.batches == problem.codes.distinct((3, 1)) == (choices, 1)
        assert scratch.nbytes == problem.scale.address.offset + choices * 5 * 2 * 4


@pytest.mark.parametrize(
    ("x", "scales", "message"),
    [
        (np.zeros(8, "float16"), "tensor", "scales is 'tensor'; it must be one of 'block', 'row'"),
        (np.zeros(8, "int32"), "row", "x is int32; it must be float16 or bfloat16 or float32"),
        (np.zeros((), "float16"), "row", "x is a scalar"),
    ],
)
def test_errors_name_the_argument_and_the_rule(x, scales, message):
    with pytest.raises(tw.Error, match=message):
        quantize_fp8(x, scales=scales)
