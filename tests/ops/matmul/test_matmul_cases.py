"""Kinds of input that have broken other matmul libraries."""

import numpy as np
import pytest

import tilewright as tw
from emulator.api import SCHEDULES
from tests.ops.support import amid_nans, get, kernels_of, ones, put, small_integers
from tests.runtime.support import isolated
from tilewright.core.layout import Layout
from tilewright.dtypes import FLOAT16
from tilewright.hardware import MMA_SYNC


@pytest.mark.parametrize("margin", [(3, 5), (8, 8)])
def test_what_lies_around_a_view_is_not_read(device, margin):
    a, b = (amid_nans(np.ones(shape), device, margin) for shape in ((129, 33), (33, 65)))
    assert np.array_equal(get(tw.matmul(a, b)), np.full((129, 65), 33))


def test_what_follows_an_aligned_row_is_not_read(device):
    buffer = np.full((136, 48), np.nan)
    buffer[:129, :33] = 1
    a = put(buffer, device)[:129, :33]
    assert np.array_equal(get(tw.linear(a, a[:65])), np.full((129, 65), 33))


@pytest.mark.parametrize("n", [1, 8, 16])
def test_few_columns(device, n):
    for b in (ones((128, n), device), ones((n, 128), device).T):
        assert np.array_equal(get(tw.matmul(ones((576, 128), device), b)), np.full((576, n), 128))


def test_unaligned_operands(device):
    shifted = ones((64, 72), device)[:, 1:65]
    assert np.array_equal(get(tw.matmul(shifted, ones((64, 64), device))), np.full((64, 64), 64))
    assert np.array_equal(get(tw.matmul(ones((8, 7), device), ones((7, 9), device))), np.full((8, 9), 7))


@pytest.mark.parametrize("m", [8, 300])
def test_the_columns_beside_out_are_left_alone(device, m):
    buffer = put(np.full((m, 16), 7), device)
    tw.linear(ones((m, 64), device), ones((9, 64), device), out=buffer[:, :9])
    assert np.array_equal(get(buffer), np.tile([64] * 9 + [7] * 7, (m, 1)))


def test_empty_results(device):
    assert tw.matmul(ones((0, 8), device), ones((8, 16), device)).shape == (0, 16)
    assert tw.matmul(ones((4, 8), device), ones((8, 0), device)).shape == (4, 0)
    assert tw.matmul(ones((0, 4, 8), device), ones((8, 16), device)).shape == (0, 4, 16)
    assert tw.plan(tw.matmul, ones((0, 8), device), ones((8, 16), device)).kernels == ()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_an_empty_sum_is_zero_or_the_bias(device, dtype):
    out = tw.matmul(ones((16, 8), device, dtype), ones((8, 24), device, dtype))
    a, b = ones((16, 0), device, dtype), ones((0, 24), device, dtype)
    assert np.array_equal(get(tw.matmul(a, b, out=out)), np.zeros((16, 24)))
    assert np.array_equal(
        get(tw.matmul(a, b, bias=put(np.arange(24), device))), np.tile(np.arange(24), (16, 1))
    )


@pytest.mark.parametrize("m, k", [(4, 2048), (200, 64)])
def test_out_is_never_read(device, m, k):
    out = put(np.full((m, 64), np.nan), device)
    assert tw.matmul(ones((m, k), device), ones((k, 64), device), out=out) is out
    assert np.array_equal(get(out), np.full((m, 64), k))


def test_more_batches_than_a_grid_has_rows(device):
    a = small_integers(np.random.default_rng(0), (65537, 8, 8))
    assert np.array_equal(get(tw.matmul(put(a, device), put(np.eye(8), device).T)), a)


@pytest.mark.exhaustive
def test_more_batches_than_a_grid_has_rows_each_with_its_own_b(device):
    a = small_integers(np.random.default_rng(0), (65537, 8, 8))
    identities = put(np.tile(np.eye(8), (65537, 1, 1)), device)
    assert np.array_equal(get(tw.matmul(put(a, device), identities)), a)


def test_out_may_not_be_an_operand(device):
    a = ones((64, 64), device)
    with pytest.raises(tw.ShapeError, match="out overlaps a"):
        tw.matmul(a, a, out=a)
    assert np.array_equal(get(a), np.ones((64, 64)))


def test_a_split_sum_has_the_same_bits_under_every_schedule(device, emulator):
    rng = np.random.default_rng(0)
    a, b = (put(rng.standard_normal(shape), device, "bfloat16") for shape in ((1, 8192), (8192, 64)))
    results = set()
    for schedule in (*SCHEDULES, "2", "3"):
        with emulator.options(schedule=schedule):
            # In float32, no rounding at the end can hide a different order.
            results.add(tw.matmul(a, b, out_dtype="float32").numpy().tobytes())
    assert len(results) == 1
    assert np.prod(emulator.take_launches()[0].grid) > 1, "one block has no order to get wrong"


@isolated(gpus="h100:2,a100:2,l40s:2,rtx5090:2,b200:2,thor:2")
def test_a_long_sum_finishes_on_two_sms():
    for device in range(6):
        a, b = (tw.asarray(np.ones(shape), "float16", device) for shape in ((256, 8192), (8192, 256)))
        assert (tw.matmul(a, b).numpy() == 8192).all()


@pytest.mark.parametrize("far", ["a", "b", "out"])
@pytest.mark.parametrize("axis", ["rows", "batches"])
def test_offsets_past_two_to_the_31(device, far, axis):
    rng = np.random.default_rng(0)
    shapes = (
        {"a": (3, 64), "b": (3, 64), "out": (3, 3)}
        if axis == "rows"
        else dict.fromkeys(("a", "b", "out"), (3, 8, 8))
    )
    values = {name: small_integers(rng, shape) for name, shape in shapes.items()}
    arrays = {name: put(value, device) for name, value in values.items()}

    shape = shapes[far]
    room = tw.empty(2 * (2**30 + 64) + 64, "float16", device.ordinal)
    arrays[far] = room._view(Layout(FLOAT16, shape, (2**30 + 64, *arrays[far].strides[1:])))
    for index in range(3):
        identity = put(np.eye(shape[-1]), device)
        tw.matmul(put(values[far][index], device), identity, out=arrays[far][index])

    tw.matmul(arrays["a"], arrays["b"].mT, out=arrays["out"])
    assert np.array_equal(get(arrays["out"]), values["a"] @ values["b"].swapaxes(-1, -2))


def test_a_row_that_does_not_end_on_16_bytes_keeps_the_fast_loop(device):
    x, odd, even = (tw.empty((rows, 768), "float16", device.ordinal) for rows in (2048, 50257, 50256))
    for weight in (odd, even):
        assert tw.plan(tw.linear, x, weight).workspace_bytes == 0
    (kernel,) = kernels_of(tw.plan(tw.linear, x, odd), device)
    assert kernel.async_copy
    assert kernel.template.startswith(f"matmul/{kernel.arch.family.replace(MMA_SYNC, 'mma_sync')}")
