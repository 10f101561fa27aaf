import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, ones, put, rounded, small_integers
from tilewright.core.layout import Layout
from tilewright.dtypes import FLOAT16
from tilewright.ops.add import ADD, MAX_ELEMENTS

DTYPES = ("float16", "bfloat16", "float32")


def configs(device):
    """Each kernel that the device has, whichever the model would choose."""
    return [tw.Config(tma=False), *[tw.Config(tma=True)] * tw.tma_available(device.ordinal)]


def test_random_shapes_strides_and_dtypes(device):
    rng = np.random.default_rng(5)
    for _ in range(60):
        ndim = int(rng.integers(1, 7))
        shape = tuple(int(size) for size in rng.integers(1, 2 + round(3000 ** (1 / ndim)), ndim))
        dtype, tidy = rng.choice(DTYPES), rng.random() < 0.5
        values = [rounded(rng.standard_normal(shape), dtype) for _ in range(2)]
        a, b, out = (Scattered(rng, x, device, dtype, tidy) for x in (*values, np.zeros(shape)))
        tw.add(a.tensor, b.tensor, out=out.tensor)
        np.testing.assert_array_equal(out.read(), rounded(values[0] + values[1], dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values(device, dtype):
    tiny = 2.0**-24 if dtype == "float16" else 2.0**-130
    a = rounded([np.inf, np.inf, np.nan, -0.0, -0.0, tiny, 65504, 2048], dtype)
    b = rounded([1, -np.inf, 1, -0.0, 0.0, tiny, 65504, 1], dtype)
    with np.errstate(all="ignore"):
        expected = rounded(a + b, dtype)
    for config in configs(device):
        result = get(tw.add(put(a, device, dtype), put(b, device, dtype), config=config))
        np.testing.assert_array_equal(result, expected)
        assert list(np.signbit(result[3:5])) == [True, False]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1, 1)])
def test_scalars_and_empty_arrays(device, shape):
    result = tw.add(ones(shape, device), ones(shape, device))
    assert result.shape == shape
    np.testing.assert_array_equal(get(result), np.full(shape, 2.0))


@pytest.mark.parametrize("cols", [8, 9])
def test_the_columns_beside_out_are_left_alone(device, cols):
    for config in configs(device) if cols == 8 else [None]:
        buffer, x = put(np.full((8, 16), 7), device), ones((8, 16), device)[:, :cols]
        tw.add(x, x, out=buffer[:, :cols], config=config)
        np.testing.assert_array_equal(get(buffer), np.tile([2] * cols + [7] * (16 - cols), (8, 1)))


def test_out_may_be_an_operand_but_not_a_shifted_one(device):
    values = small_integers(np.random.default_rng(0), 10_000)
    for config in configs(device):
        x = put(values, device)
        assert tw.add(x, ones(10_000, device), out=x, config=config) is x
        tw.add(x, x, out=x, config=config)
        with pytest.raises(tw.ShapeError, match="out overlaps a"):
            tw.add(x[:-8], ones(9_992, device), out=x[8:], config=config)
        np.testing.assert_array_equal(get(x), 2 * (values + 1))


def test_rows_two_to_the_30_apart(device):
    far = tw.empty((3, 1 << 30), "float16", device.ordinal)[:, :64]
    values = small_integers(np.random.default_rng(1), (3, 64))
    for extra, config in enumerate(configs(device)):
        tw.add(put(values, device), put(np.full((3, 64), extra), device), out=far, config=config)
        result = tw.add(far, ones((3, 64), device), config=config)
        np.testing.assert_array_equal(get(result), values + extra + 1)


def test_an_array_too_large_for_one_launch_is_cut_into_aligned_pieces():
    size = 5 * MAX_ELEMENTS + 3
    operand = Layout.dense(FLOAT16, [size])
    end = 0
    for problem in ADD.describe(operand, operand).lower().problems:
        assert problem.c.cols <= MAX_ELEMENTS
        assert {(array.address.offset, array.alignment) for array in problem.arrays} == {(2 * end, 16)}
        end += problem.c.cols
    assert end == size


def test_a_large_dense_sum_takes_tma_where_there_is_one(device):
    x = tw.empty((8192, 4096), "bfloat16", device.ordinal)
    (kernel,) = tw.plan(tw.add, x, x).kernels
    assert kernel.endswith("tma" if tw.tma_available(device.ordinal) else "vector")


def test_each_byte_moves_once(device, emulator):
    x = ones((33, 1000), device)
    for config in configs(device):
        tw.add(x, x, config=config)
        (launch,) = emulator.take_launches()
        assert (launch.global_bytes_read, launch.global_bytes_written) == (2 * 66_000, 66_000)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (((4, 8), "float16"), ((8,), "float16"), tw.ShapeError, r"\(4, 8\).*\(8,\).*must be equal"),
        (((8,), "float16"), ((8,), "float32"), tw.ShapeError, "float16 and b is float32"),
        (((8,), "int32"), ((8,), "int32"), tw.UnsupportedError, "int32; it must be float16"),
    ],
)
def test_a_bad_call_is_explained(a, b, error, message):
    with pytest.raises(error, match=message):
        tw.add(tw.empty(*a), tw.empty(*b))
