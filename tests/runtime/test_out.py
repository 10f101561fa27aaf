import random

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.support import (
    DLPackArray,
    InterfaceArray,
    M,
    N,
    assert_equal,
    device_case,
    full,
    integers,
    linear_case,
)
from tests.runtime.toy import blend

PLACES = {"device": tw.asarray, "host": np.array}
on_host_and_device = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


@on_host_and_device
def test_out_is_returned_and_nothing_around_it_changes(place):
    x, weight, expected = linear_case()
    values = np.full((M + 2, N + 16), 7, np.float16)
    values[1:-1, 8:-8] = np.nan
    buffer = place(values)
    out = buffer[1:-1, 8:-8]
    assert tw.linear(place(x), place(weight), out=out) is out
    values[1:-1, 8:-8] = expected
    assert_equal(buffer, values)


@on_host_and_device
@pytest.mark.parametrize(
    ("shape", "dtype"), [((N, M), "float16"), ((1, M, N), "float16"), ((M, N), "float32")]
)
def test_out_must_have_the_results_shape_and_dtype(place, shape, dtype):
    x, weight, _ = linear_case()
    with pytest.raises(tw.ShapeError, match=r"out is .*; the result is float16 \(24, 40\)"):
        tw.linear(place(x), place(weight), out=place(np.zeros(shape, dtype)))


@on_host_and_device
def test_an_overlap_is_refused_even_once_the_signature_is_cached(place):
    values = integers((128, 64))
    buffer, other = place(values), place(values[:64])
    a = buffer[:64]
    tw.matmul(a, other, out=place(values[:64]))
    for out in (a, buffer[63:127]):
        with pytest.raises(tw.ShapeError, match="out overlaps a"):
            tw.matmul(a, other, out=out)
        with pytest.raises(tw.ShapeError, match="out overlaps b"):
            tw.matmul(other, a, out=out)
    assert_equal(buffer, values)
    assert_equal(tw.matmul(a, a, out=buffer[64:]), values[:64] @ values[:64])


@on_host_and_device
def test_column_blocks_of_one_buffer_do_not_overlap(place):
    values = integers((64, 192))
    buffer = place(values)
    a, b = buffer[:, :64], buffer[:, 128:]
    tw.matmul(a, b, out=place(values.copy())[:, 64:128])
    tw.matmul(a, b, out=buffer[:, 64:128])
    values[:, 64:128] = values[:, :64] @ values[:, 128:]
    assert_equal(buffer, values)
    with pytest.raises(tw.ShapeError, match="out overlaps b"):
        tw.matmul(a, b, out=buffer[:, 72:136])


def test_an_elementwise_op_refuses_exactly_the_harmful_overlaps(axpy):
    rng, size, outcomes = random.Random(0), 4, set()

    def random_slice():
        step = rng.choice([1, 2, -1])
        start = rng.randint(size, size + 5)
        return slice(start, start + size * step, step)

    for _ in range(200):
        values = np.arange(20, dtype=np.float32)
        buffer, (a, b, out) = tw.asarray(values), (random_slice() for _ in range(3))
        harmful = any(view != out and set(values[view]) & set(values[out]) for view in (a, b))
        outcomes.add("refused" if harmful else "in place" if out in (a, b) else "apart")
        if harmful:
            with pytest.raises(tw.ShapeError, match="out overlaps"):
                blend(buffer[a], buffer[b], out=buffer[out], config=axpy)
        else:
            blend(buffer[a], buffer[b], out=buffer[out], config=axpy)
            values[out] = 2 * values[a] + 3 * values[b]
        assert_equal(buffer, values)
    assert outcomes == {"refused", "in place", "apart"}


def test_out_may_not_overlap_itself():
    x, weight, expected = linear_case()
    on_device = InterfaceArray(expected, strides=(16, 2))
    on_host = np.lib.stride_tricks.as_strided(expected, strides=(16, 2))
    for place, out in ((tw.asarray, on_device), (np.array, on_host)):
        with pytest.raises(tw.ShapeError, match="its elements may overlap"):
            tw.linear(place(x), place(weight), out=out)


def test_a_read_only_out_is_refused():
    x, weight, expected = device_case()
    frozen = InterfaceArray(expected, read_only=True)
    for writable in (full((M, N), 0), InterfaceArray(expected), tw.asarray(InterfaceArray(expected))):
        tw.linear(x, weight, out=writable)
    for out in (frozen, tw.asarray(frozen), DLPackArray(tw.asarray(frozen))):
        with pytest.raises(tw.ShapeError, match="out is read-only"):
            tw.linear(x, weight, out=out)
        with pytest.raises(tw.ShapeError, match="out is read-only"):
            tw.plan(tw.linear, x, weight, out=out)
    expected.flags.writeable = False
    with pytest.raises(tw.ShapeError, match="out is read-only"):
        tw.linear(x.numpy(), weight.numpy(), out=expected)
