"""What tw.conv2d refuses, and how it says so."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.core.layout import Layout
from tilewright.dtypes import FLOAT16
from tilewright.ops.conv2d import CONV2D


def half(*shape):
    return np.zeros(shape, "float16")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": half(8, 5)}, r"x is \(8, 5\); it must be \[N, C, H, W\] or \[C, H, W\]"),
        ({"x": half(1, 8, 0, 6), "padding": 2}, "H and W at least 1"),
        ({"weight": half(4, 8, 3)}, r"weight is \(4, 8, 3\); it must be \[O, C, R, S\]"),
        ({"weight": half(4, 8, 0, 3)}, "R and S at least 1"),
        ({"weight": half(4, 2, 3, 3)}, "channels, 8 and 2, must be equal.*no groups"),
        ({"weight": np.zeros((4, 8, 3, 3), "float32")}, "x is float16 and weight is float32"),
        ({"bias": half(8)}, r"bias is \(8,\); it must be \(4,\), one for each filter"),
        ({"stride": 0}, "stride is 0; it must be an integer from 1 up, or a pair"),
        ({"stride": (1, 1, 1)}, r"stride is \(1, 1, 1\)"),
        ({"stride": ()}, r"stride is \(\)"),
        ({"stride": 1.5}, "stride is 1.5"),
        ({"stride": None}, "stride is None"),
        ({"dilation": (1, -1)}, r"dilation is \(1, -1\)"),
        ({"padding": True}, "padding is True"),
        ({"padding": -1}, "padding is -1; it must be 'valid', 'same', an integer from 0 up"),
        ({"padding": "full"}, "padding is 'full'"),
        ({"padding": "same", "stride": 2}, "'same' needs a stride of 1"),
        ({"dilation": (1, 4), "padding": 1}, "width of 6, and 8 with padding; it must be at least 9"),
        ({"activation": "tanh"}, "activation is 'tanh'; it must be one of"),
        ({"out": half(1, 4, 5, 6)}, r"out is float16 \(1, 4, 5, 6\); the result is float16 \(1, 4, 3, 4\)"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(tw.ShapeError, match=message):
        tw.conv2d(**{"x": half(1, 8, 5, 6), "weight": half(4, 8, 3, 3)} | changes)


def test_other_dtypes_are_unsupported():
    with pytest.raises(tw.UnsupportedError, match="x is float32; it must be float16 or bfloat16"):
        tw.conv2d(np.zeros((1, 8, 5, 6), "float32"), np.zeros((4, 8, 3, 3), "float32"))
    with pytest.raises(tw.UnsupportedError, match="bias is int32"):
        tw.conv2d(half(1, 8, 5, 6), half(4, 8, 3, 3), np.zeros(4, "int32"))


def test_out_may_not_be_x():
    x = tw.zeros((1, 8, 5, 6), "float16")
    with pytest.raises(tw.ShapeError, match="out overlaps x"):
        tw.conv2d(x, tw.zeros((8, 8, 3, 3), "float16"), padding=1, out=x)


@pytest.mark.parametrize(
    ("x", "weight", "options", "message"),
    [
        ((1, 8, 3, 3), (8, 8, 3, 3), {"stride": 1 << 31}, "stride is 2147483648; the limit"),
        ((1, 8, 3, 3), (8, 8, 3, 3), {"padding": 1 << 30}, "height of 2147483651 with padding"),
        ((1 << 20, 8, 64, 64), (8, 8, 1, 1), {}, "4294967296 pixels.*split the batch"),
        ((1 << 12, 1 << 10, 64, 64), (8, 1 << 10, 3, 3), {}, "x must be packed.*34359738368 bytes"),
        ((1, 1 << 25, 3, 3), (8, 1 << 25, 3, 3), {}, "16777216 filters or channels"),
    ],
)
def test_sizes_that_kernels_cannot_count(x, weight, options, message):
    with pytest.raises(tw.UnsupportedError, match=message):
        CONV2D.describe(Layout.dense(FLOAT16, x), Layout.dense(FLOAT16, weight), **options).lower()
