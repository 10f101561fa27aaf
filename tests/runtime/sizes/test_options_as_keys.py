"""What a call makes of its options does not depend on the calls before it."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.runtime import toy
from tests.runtime.support import DLPackArray, device_case

on_each_kind = pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLPackArray], ids=["tensor", "dlpack"])


class Held:
    """A number in a box, as in a tensor with no axes. It hashes by identity."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


def attention(wrap=lambda tensor: tensor, **options):
    q = wrap(tw.zeros((20, 64), "float16"))
    return tw.attention(q, q, q, **options)


def images():
    return tuple(
        tw.zeros((count, side, side, 8), "float16").transpose(0, 3, 1, 2) for count, side in ((1, 6), (8, 1))
    )


def conv2d(wrap=lambda tensor: tensor, **options):
    return tw.conv2d(*map(wrap, images()), **options)


@on_each_kind
@pytest.mark.parametrize(
    ("call", "name", "valid", "equals"),
    [
        (attention, "causal", True, (1, 1.0, np.True_)),
        (attention, "causal", False, (0, 0.0)),
        (
            lambda wrap, **options: attention(wrap, causal=True, **options),
            "window",
            1,
            (1.0, True, Fraction(1)),
        ),
        (conv2d, "stride", 2, (2.0, np.float32(2))),
        (conv2d, "stride", (2, 2), ((2, 2.0), [2.0, 2])),
        (conv2d, "dilation", (1, 1), ((True, 1),)),
        (conv2d, "padding", 0, (False, 0.0)),
    ],
)
def test_an_equal_option_of_a_wrong_type_is_refused_after_the_valid_call_too(
    plans, wrap, call, name, valid, equals
):
    for _ in range(2):
        for equal in equals:
            with pytest.raises(tw.ShapeError, match=f"^{name} "):
                call(wrap, **{name: equal})
        call(wrap, **{name: valid})
    assert len(plans) == 1


@on_each_kind
@pytest.mark.parametrize("boxed", [Held, np.array, lambda value: [value, value]])
@pytest.mark.parametrize("place", [lambda box: box, lambda box: box if type(box) is list else (box, box)])
def test_a_stride_that_has_changed_is_read_again(wrap, boxed, place):
    box = boxed(2)
    stride, plan = place(box), tw.plan(tw.conv2d, *images(), stride=place(box))
    assert conv2d(wrap, stride=stride).shape == (1, 8, 3, 3)
    if isinstance(box, Held):
        box.value = 3
    else:
        box[slice(None) if type(box) is list else ...] = [3, 3] if type(box) is list else 3
    assert conv2d(wrap, stride=stride).shape == (1, 8, 2, 2)
    assert plan(*map(wrap, images())).shape == (1, 8, 3, 3)


@pytest.mark.parametrize("kind", [float, np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", ["inf", "-inf", "nan"])
def test_a_scale_that_is_not_finite_is_refused_in_any_type(kind, value):
    with pytest.raises(tw.ShapeError, match=r"^scale must be"):
        attention(scale=kind(float(value)))


def test_a_scale_past_any_float_is_refused():
    with pytest.raises(tw.ShapeError, match=r"^scale must be"):
        attention(scale=10**400)


@pytest.mark.parametrize("kind", [float, np.float64, np.float32])
def test_the_two_zeros_are_two_options(axpy, kind):
    for factor in map(kind, (0.0, -0.0, 0.0)):
        total = tw.asarray([-0.0], "float32")
        toy.accumulate(total, tw.asarray([1], "float32"), factor=factor, config=axpy)
        assert np.signbit(total.numpy()) == np.signbit(factor)


def test_the_usual_options_are_planned_once(plans):
    x, weight, _ = device_case()
    for _ in range(2):
        for out_dtype in ("float32", np.float32, np.dtype("float32")):
            tw.linear(x, weight, out_dtype=out_dtype, config=tw.Config(batch_invariant=False))
        attention(scale=np.float32(0.5), causal=True, window=np.int64(3))
        conv2d(stride=[2, 2])
    assert len(plans) == 5
