"""tw.rms_norm."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, put, rounded
from tests.ops.traffic import traffic
from tilewright.core.samples import Expected
from tilewright.dtypes import as_dtype
from tilewright.measure.case import compare

DTYPES = ["float16", "bfloat16", "float32"]


def check(result, x, weight, dtype, eps=1e-6):
    values = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps) * weight
    compare(result, Expected(values, np.abs(values) * 2.0**-20), as_dtype(dtype))


@pytest.mark.every_device
def test_a_strided_row_whose_squares_overflow_float16(device):
    x = put(np.tile([300, np.nan], (3, 64)), device)[:, ::2]
    assert (get(tw.rms_norm(x, put(np.full(64, 1.5), device, "float32"))) == 1.5).all()


def test_random_shapes_strides_and_dtypes(device):
    rng = np.random.default_rng(device.ordinal)
    for _ in range(25):
        dtype, tidy, n = rng.choice(DTYPES), rng.random() < 0.4, int(rng.choice([1, 7, 40, 64, 264, 1100]))
        shape, other = (*rng.integers(1, 4, rng.integers(5)), n), rng.choice([dtype, dtype, *DTYPES])
        x, weight = rounded(9 * rng.standard_normal(shape), dtype), rounded(rng.standard_normal(n), other)
        operands = [Scattered(rng, *one, tidy) for one in ((x, device, dtype), (weight, device, other))]
        out = operands[0] if rng.random() < 0.3 else Scattered(rng, 0 * x, device, dtype, tidy)
        offset, eps = rng.choice([0, 1]), rng.choice([1e-6, 3])
        tw.rms_norm(*(one.tensor for one in operands), eps=eps, weight_offset=offset, out=out.tensor)
        check(out.read(), x, weight + offset, dtype, eps)


@pytest.mark.parametrize("approx", ["up", "down"])
def test_the_worst_root_and_rows_past_the_registers_in_place(hopper, emulator, approx):
    x = rounded(np.random.default_rng(0).standard_normal((2, 40_003)), "float32")
    tensor = tw.asarray(x, "float32")
    with emulator.options(approx=approx):
        check(get(tw.rms_norm(tensor, out=tensor)), x, 1, "float32")


@pytest.mark.parametrize("n", [72, 1001, 4096])
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_kernel(device, n):
    """The weight has the other 16-bit type, or the row is misaligned: both take the general kernel."""
    rng = np.random.default_rng(n)
    x, weight = rng.standard_normal((19, n)), rng.integers(1, 99, n) / 64
    rows, gains = put(x, device), put(weight, device)
    whole = get(tw.rms_norm(rows, gains, config=tw.Config(batch_invariant=True)))
    shifted = put(np.pad(x, ((0, 0), (1, 0))), device)[:, 1:]
    for some, its_weight in (
        (rows[-1:], gains),
        (rows[-5:], put(weight, device, "bfloat16")),
        (shifted, gains),
    ):
        np.testing.assert_array_equal(get(tw.rms_norm(some, its_weight)), whole[-len(some) :])


def test_what_is_not_finite_stays_in_its_row(device):
    x = np.ones((40, 8))
    x[1, 0], x[2, 0], x[3] = np.nan, np.inf, 0
    expected = x.copy()
    expected[1], expected[2] = np.nan, [np.nan] + [0] * 7
    np.testing.assert_array_equal(get(tw.rms_norm(put(x, device))), expected)


@pytest.mark.parametrize(
    ("dtype", "n"), [("bfloat16", 4096), ("float16", 128), ("float32", 2880), ("float16", 16384)]
)
def test_each_byte_moves_once_and_as_vectors(device, emulator, dtype, n):
    x, nbytes = tw.zeros((5, n), dtype, device.ordinal), 5 * n * as_dtype(dtype).size
    # Every row reads the weight too, from a cache.
    assert traffic(device, tw.rms_norm, x, x[0]) == [(2 * nbytes, nbytes)] * 2


def test_only_the_pieces_that_are_misaligned_move_by_elements(device, emulator):
    """Every other row starts on 16 bytes, and each ends in half a piece."""
    x = tw.zeros((4, 68), "float16", device.ordinal)
    assert traffic(device, tw.rms_norm, x) == [(4 * 136, 4 * 136), (2 * 128, 2 * 128)]


def test_every_sm_has_a_block_once_there_are_as_many_rows(device, emulator):
    with emulator.options(execute=False):
        for rows in (1, device.gpu.sms, 2 * device.gpu.sms - 1, 32768):
            tw.rms_norm(tw.empty((rows, 128), "float16", device.ordinal))
            assert emulator.take_launches()[0].grid[0] >= min(rows, device.gpu.sms)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_an_empty_array_is_no_work(shape):
    assert not tw.plan(tw.rms_norm, tw.zeros(shape, "float16")).kernels


def test_a_large_strided_array_gets_a_warning():
    with pytest.warns(tw.PerformanceWarning, match="x has a stride of 8192.*contiguous"):
        tw.plan(tw.rms_norm, tw.empty((8192, 8192), "float16").T)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((), "float16")}, r"x is \(\)"),
        ({"x": np.ones((2, 8), "int32")}, "x is int32"),
        ({"weight": np.ones(4, "float16")}, r"weight is \(4,\); it must be \(8,\)"),
        ({"weight": np.ones(8)}, "weight is float64"),
        ({"eps": -1}, "eps is -1; it must be a number from 0"),
        ({"eps": None}, "eps is None"),
        ({"weight_offset": np.nan}, "weight_offset is nan"),
        ({"weight_offset": 1}, "0 when there is no weight"),
        ({"out": np.ones((2, 8), "float32")}, "out is float32"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_errors(changes, message):
    with pytest.raises(tw.Error, match=message):
        tw.rms_norm(**{"x": np.ones((2, 8), "float16")} | changes)
