"""Activations, special values and precision."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import get, ones, put, rounded

ACTIVATIONS = {
    "relu": lambda x: max(x, 0),
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + math.tanh(x / 2)) / 2,
}
# Decode and prefill take different kernels.
ROWS = (2, 260)


def through_bias(values, m, device, **options):
    """The epilogue's result for each of `values`, which reach it as the bias of a product of zeros."""
    x, weight = (tw.zeros((rows, 64), "float16", device.ordinal) for rows in (m, len(values)))
    return get(tw.linear(x, weight, put(values, device, "float32"), **options))


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(device, activation, m):
    x = rounded([*np.linspace(-12, 12, 120), -1e30, -1e4, -100, -88, 88, 100, 1e4, 1e30], "float32")
    result = through_bias(x, m, device, activation=activation, out_dtype="float32")
    expected = np.array([ACTIVATIONS[activation](value) for value in x])
    assert (np.abs(result - expected) <= 4e-7 * np.minimum(np.abs(x), np.abs(expected) + 4)).all()


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_nan_and_infinity_come_through(device, activation, m):
    result = through_bias([np.nan, np.inf] * 4, m, device, activation=activation)
    assert np.array_equal(result, np.tile([np.nan, np.inf], (m, 4)), equal_nan=True)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("out_dtype", ["float16", "bfloat16"])
def test_the_result_is_rounded_once_to_nearest_even(device, out_dtype, m):
    x = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65519, 65520, -1e5, 2**-24]
    with np.errstate(over="ignore"):
        expected = np.tile(rounded(x, out_dtype), (m, 1))
    assert np.array_equal(through_bias(x, m, device, out_dtype=out_dtype), expected)


@pytest.mark.parametrize("m", ROWS)
def test_a_nan_spoils_only_its_own_row(device, m):
    x = np.ones((m, 72))
    x[1, 70] = np.nan
    result = get(tw.linear(put(x, device), ones((40, 72), device)))
    assert np.array_equal(result, np.tile(x.sum(axis=1, keepdims=True), 40), equal_nan=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_strict_float32_keeps_bits_that_tf32_loses(device, transposed):
    a, identity = put(np.full((64, 64), 1 + 2**-20), device, "float32"), put(np.eye(64), device, "float32")
    b = identity.T if transposed else identity
    assert (get(tw.matmul(a, b)) == 1 + 2**-20).all()
    assert (get(tw.matmul(b, a)) == 1 + 2**-20).all()
    assert (get(tw.matmul(a, b, precision="tf32")) == 1).all()


def test_sums_are_float32_unless_asked(device):
    # 2048 + 1 is not a float16, so a float16 sum that starts at 2048 loses each later 1.
    x = np.zeros((16, 256))
    x[:, 0], x[:, 16::16] = 2048, 1
    operands = put(x, device), ones((16, 256), device)
    assert (get(tw.linear(*operands, out_dtype="float32")) == 2063).all()
    narrow = get(tw.linear(*operands, out_dtype="float32", config=tw.Config(fp16_accumulate=True)))
    assert ((narrow >= 2048) & (narrow < 2063)).all()
