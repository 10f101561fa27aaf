"""residual= is added after the activation and before the one rounding, by every kernel."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, ones, put, rounded, small_integers

# One that splits K, and one that has whole tiles and ragged ones.
SHAPES = {"decode": (5, 72, 2048), "prefill": (300, 264, 64)}


def layer(device, shape, dtype="float16"):
    (m, n, k), rng = shape, np.random.default_rng(0)
    x, weight, bias, residual = (small_integers(rng, one) for one in ((m, k), (n, k), (n,), (m, n)))
    operands = [put(one, device, dtype) for one in (x, weight, bias)]
    return operands, np.maximum(x @ weight.T + bias, 0), residual


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_it_is_added_after_the_activation(device, shape, dtype):
    operands, activated, residual = layer(device, SHAPES[shape])
    result = tw.linear(*operands, activation="relu", residual=put(residual, device, dtype))
    assert result.dtype == "float16"
    assert np.array_equal(get(result), activated + residual)


@pytest.mark.parametrize("m, k", [(4, 64), (4, 2048), (100, 64), (100, 1024)])
def test_with_a_bias_and_no_activation(device, m, k):
    rng = np.random.default_rng(0)
    x, weight, bias, residual = (small_integers(rng, one) for one in ((m, k), (136, k), (136,), (m, 136)))
    stream = put(residual, device)
    tw.linear(*(put(one, device) for one in (x, weight, bias)), residual=stream, out=stream)
    assert np.array_equal(get(stream), x @ weight.T + bias + residual)


@pytest.mark.parametrize("m", [4, 200])
def test_the_product_is_not_rounded_first(device, m):
    x = np.zeros((m, 64))
    x[:, :2] = 2048, 1
    result = tw.linear(put(x, device), ones((16, 64), device), residual=put(np.full((m, 16), -2048), device))
    assert np.array_equal(get(result), np.ones((m, 16)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_out_may_be_the_residual(device, shape, dtype):
    operands, activated, residual = layer(device, SHAPES[shape])
    stream = put(residual, device, dtype)
    for calls in (1, 2):
        assert tw.linear(*operands, activation="relu", residual=stream, out=stream, out_dtype=dtype) is stream
        assert np.array_equal(get(stream), calls * activated + residual)


@pytest.mark.parametrize("seed", range(8))
def test_any_strides(device, seed):
    rng = np.random.default_rng(seed)
    m, n = rng.choice([3, 70]), rng.choice([24, 37])
    x, weight, values = (small_integers(rng, shape) for shape in ((2, m, 64), (n, 64), (2, m, n)))
    residual = Scattered(rng, values, device, "float16", tidy=seed % 4 == 0)
    out = residual if seed % 2 else Scattered(rng, values * np.nan, device, "float16", tidy=seed % 4 == 2)
    tw.linear(put(x, device), put(weight, device), residual=residual.tensor, out=out.tensor)
    assert np.array_equal(out.read(), x @ weight.T + values)


def test_a_residual_that_repeats_along_an_axis(device):
    rng = np.random.default_rng(0)
    x, weight, positions = (small_integers(rng, shape) for shape in ((3, 20, 64), (40, 64), (20, 40)))
    table = put(positions, device)
    repeated = table._view(table._layout._replace(shape=(3, 20, 40), strides=(0, 40, 1)))
    result = tw.linear(put(x, device), put(weight, device), residual=repeated)
    assert np.array_equal(get(result), x @ weight.T + positions)


@pytest.mark.parametrize(
    "a, b",
    [((64,), (64, 8)), ((8, 64), (64,)), ((64,), (64,)), ((2, 1, 8, 64), (3, 64, 8)), ((8, 0), (0, 8))],
)
def test_the_shapes_of_matmul(device, a, b):
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, a), small_integers(rng, b)
    residual = rounded(rng.standard_normal(np.shape(a @ b)), "float16")
    result = tw.matmul(put(a, device), put(b, device), residual=put(residual, device))
    assert np.array_equal(get(result), rounded((a @ b + residual).astype(np.float32), "float16"))


def test_it_takes_no_launch_and_no_workspace_of_its_own(device):
    for m, n, k in SHAPES.values():
        x, weight, residual = (tw.empty(one, "float16", device.ordinal) for one in ((m, k), (n, k), (m, n)))
        plain, fused = tw.plan(tw.linear, x, weight), tw.plan(tw.linear, x, weight, residual=residual)
        assert (len(fused.kernels), fused.workspace_bytes) == (len(plain.kernels), plain.workspace_bytes)


def test_other_overlaps_are_refused(emulator):
    buffer, x = tw.asarray(np.ones((65, 64)), "float16"), tw.asarray(np.ones((64, 64)), "float16")
    tw.linear(x, x, residual=buffer[:64], out=buffer[:64])
    before = get(buffer)
    emulator.take_launches()
    for residual in (buffer[1:], buffer[:64].T):
        with pytest.raises(tw.ShapeError, match="out overlaps residual"):
            tw.linear(x, x, residual=residual, out=buffer[:64])
    with pytest.raises(tw.ShapeError, match="out overlaps x"):
        tw.linear(buffer[:64], x, residual=buffer[:64], out=buffer[:64])
    assert emulator.take_launches() == []
    assert np.array_equal(get(buffer), before)


def test_a_bad_residual_is_explained():
    x = tw.zeros((4, 8), "float16")
    with pytest.raises(tw.ShapeError, match=r"residual is \(4,\); it must be \(4, 4\)"):
        tw.linear(x, x, residual=tw.zeros(4, "float16"))
    with pytest.raises(tw.UnsupportedError, match="residual is int32"):
        tw.linear(x, x, residual=tw.zeros((4, 4), "int32"))
