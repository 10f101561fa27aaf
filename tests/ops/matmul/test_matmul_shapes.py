"""torch.matmul's shapes, over any strides, against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, put, rounded, small_integers
from tilewright.ops.matmul import LINEAR

DTYPES = ("float16", "bfloat16", "float32")


def random_shapes(rng):
    m, n, k = (int(rng.choice([1, 2, 7, 8, 16, 24, 33, 64, 72, 130])) for _ in range(3))
    batch = [int(size) for size in rng.integers(1, 4, rng.choice([0, 0, 1, 2, 3]))]

    def batch_of_one_operand():
        return [size if rng.random() < 0.75 else 1 for size in batch[rng.choice([0, 0, 0, 1]) :]]

    a = (k,) if rng.random() < 0.1 else (*batch_of_one_operand(), m, k)
    b = (k,) if rng.random() < 0.1 else (*batch_of_one_operand(), k, n)
    return a, b


def check_random_call(seed, device):
    rng = np.random.default_rng(seed)
    dtype, tidy = str(rng.choice(DTYPES)), rng.random() < 0.6
    a, b = (small_integers(rng, shape) for shape in random_shapes(rng))
    expected, options = np.asarray(a @ b), {}
    if b.ndim > 1 and rng.random() < 0.4:
        bias = small_integers(rng, b.shape[-1])
        options["bias"] = Scattered(rng, bias, device, str(rng.choice(DTYPES)), tidy).tensor
        expected = expected + bias
    if rng.random() < 0.3:
        options["activation"], expected = "relu", np.maximum(expected, 0)
    if rng.random() < 0.3:
        options["out_dtype"] = str(rng.choice(DTYPES))
    if rng.random() < 0.4:
        options["precision"] = "tf32"
    out_dtype = options.get("out_dtype", dtype)
    operands = [Scattered(rng, values, device, dtype, tidy).tensor for values in (a, b)]

    if rng.random() < 0.6:
        out = Scattered(rng, np.full(expected.shape, np.nan), device, out_dtype, rng.random() < 0.6)
        tw.matmul(*operands, out=out.tensor, **options)
        result = out.read()
    else:
        result = get(tw.matmul(*operands, **options))
    assert result.shape == expected.shape
    assert np.array_equal(result, rounded(expected, out_dtype)), f"seed {seed}: {operands}, {options}"


@pytest.mark.also_on_rtx
def test_random_shapes_strides_and_dtypes(device):
    for seed in range(120):
        check_random_call(seed, device)


@pytest.mark.exhaustive
def test_many_more_random_calls(device):
    for seed in range(120, 1000):
        check_random_call(seed, device)


@pytest.mark.parametrize("repeated", ["a rows", "a columns", "b rows", "b columns", "a batch", "b batch"])
def test_a_stride_of_zero(device, repeated):
    rng = np.random.default_rng(0)
    values = {"a": small_integers(rng, (3, 24, 32)), "b": small_integers(rng, (3, 32, 40))}
    arrays = {name: put(value, device) for name, value in values.items()}
    name, axis = repeated[0], ["batch", "rows", "columns"].index(repeated[2:])
    layout = arrays[name]._layout
    strides = tuple(0 if index == axis else stride for index, stride in enumerate(layout.strides))
    arrays[name] = arrays[name]._view(layout._replace(strides=strides))
    values[name] = np.broadcast_to(values[name].take([0], axis), layout.shape)
    assert np.array_equal(get(tw.matmul(arrays["a"], arrays["b"])), values["a"] @ values["b"])


def test_rows_that_overlap_like_a_sliding_window(device):
    signal = small_integers(np.random.default_rng(0), 8 * 40 + 64)
    tensor = put(signal, device)
    windows = tensor._view(tensor._layout._replace(shape=(40, 64), strides=(8, 1)))
    expected = np.lib.stride_tricks.sliding_window_view(signal, 64)[::8][:40]
    assert np.array_equal(get(tw.matmul(windows, windows.T)), expected @ expected.T)


def test_heads_of_a_fused_buffer_take_one_launch(device):
    qkv = small_integers(np.random.default_rng(0), (2, 40, 3, 4, 16))
    q, k = (put(qkv, device)[:, :, part].transpose(0, 2, 1, 3) for part in (0, 1))
    plan = tw.plan(tw.matmul, q, k.mT)
    assert len(plan.kernels) == 1
    assert np.array_equal(get(plan(q, k.mT)), np.einsum("bshd,bthd->bhst", qkv[:, :, 0], qkv[:, :, 1]))


@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 5)])
def test_linear(device, leading):
    rng = np.random.default_rng(0)
    x, weight, bias = (small_integers(rng, shape) for shape in ((*leading, 48), (24, 48), (24,)))
    result = tw.linear(*(put(values, device) for values in (x, weight, bias)))
    assert np.array_equal(get(result), x @ weight.T + bias)


def test_the_leading_axes_of_a_linear_layer_are_just_more_rows(device):
    weight = tw.empty((256, 256), "bfloat16", device.ordinal)
    stacked, flat = (tw.empty(shape, "bfloat16", device.ordinal) for shape in ((64, 1, 256), (64, 256)))
    problems = [LINEAR.describe(x._layout, weight._layout).lower().problems for x in (stacked, flat)]
    assert problems[0] == problems[1]
