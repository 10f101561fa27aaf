"""tw.conv2d."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from tilewright.config import Config
from tilewright.core.checks import MAX_EXTENT, check_choice, hashable, require_dtype, require_shape
from tilewright.core.hints import Activation, AnyArray, ArrayLike, Padding, StreamLike
from tilewright.core.kernel import Problem
from tilewright.core.layout import Layout
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import as_matrices
from tilewright.dtypes import FLOAT_DTYPES, HALF_DTYPES
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.problem import ACTIVATIONS
from tilewright.ops.conv2d.images import CHUNK, Images, Sweep
from tilewright.ops.conv2d.problem import as_implicit_matmul, as_plain_matmul
from tilewright.runtime.op import Op

MAX_CHANNELS = 1 << 24


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Padding | str = 0,
    dilation: int | Sequence[int] = 1,
    activation: Activation | str | None = None,
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes `activation(torch.nn.functional.conv2d(...))`, without groups, as an implicit GEMM.

    The shapes are the same in any memory layout. The call is fastest if `x` and `weight` are both
    channels-last, since other arrays pass through a copy. A new result is channels-last if either of them is.

    Args:
        x: `[N, C, H, W]` or `[C, H, W]`, in float16 or bfloat16.
        weight: `[O, C, R, S]`, in the same dtype.
        bias: `[O]`, in float16, bfloat16 or float32.
        stride: An integer, or a pair (height, width).
        padding: The zeros on each side: an integer, a pair, "valid" for none, or "same", which needs a
            stride of 1.
        dilation: The distance between a filter's taps: an integer, or a pair.
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu" or None.
        out: An array of the result's shape and dtype to write to. It must overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[N, O, H_out, W_out]`, or `[O, H_out, W_out]`, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The operands do not match, the filter is larger than the image, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> x = tw.zeros((2, 14, 14, 16), "float16").transpose(0, 3, 1, 2)  # channels-last
        >>> weight = tw.zeros((32, 3, 3, 16), "float16").transpose(0, 3, 1, 2)
        >>> tw.conv2d(x, weight, stride=2, padding=1, activation="relu").shape
        (2, 32, 7, 7)
    """
    options = hashable(stride), hashable(padding), hashable(dilation), activation, config
    return CONV2D.run((x, weight, bias), options, out, stream)


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether channels lie closer than rows and columns do. The stride of an axis of size 1 says nothing."""
    spatial = [abs(stride) for size, stride in zip(shape[-2:], strides[-2:], strict=True) if size > 1]
    return shape[-3] > 1 and 0 < abs(strides[-3]) < min(spatial, default=0)


def _order(ndim: int, channels_last: bool) -> tuple[int, ...] | None:
    return (*range(ndim - 3), ndim - 2, ndim - 1, ndim - 3) if channels_last else None


def result_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    return Layout.dense(HALF_DTYPES[0], shape, _order(len(shape), channels_last)).strides


def _results(x: Operand, weight: Operand, stride: Any, padding: Any, dilation: Any) -> list[Result]:
    down, across = sweeps_of(x.layout.shape, weight.layout.shape, stride, padding, dilation)
    shape = (*x.layout.shape[:-3], weight.layout.shape[0], down.outputs, across.outputs)
    channels_last = any(is_channels_last(one.layout.shape, one.layout.strides) for one in (x, weight))
    return [Result(x.layout.dtype, shape, _order(len(shape), channels_last))]


def _lower(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    out: Output,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    activation: Any,
) -> list[Problem]:
    check_choice("activation", activation, ACTIVATIONS)
    _check_operands(x, weight, bias)
    (result,) = out.results
    if result.layout.size == 0:
        return []
    _check_limits(weight.layout.shape, result.layout.shape)

    down, across = sweeps_of(x.layout.shape, weight.layout.shape, stride, padding, dilation)
    arrays = Images.of(x), Images.of(weight), Images.of(result), bias and as_matrices(bias).transposed
    if down.is_identity and across.is_identity and (product := as_plain_matmul(*arrays, activation)):
        return [product]
    return [as_implicit_matmul(*arrays, activation, (down, across), out.scratch())]


def _check_operands(x: Operand, weight: Operand, bias: Operand | None) -> None:
    x_shape, weight_shape = x.layout.shape, weight.layout.shape
    if len(x_shape) not in (3, 4) or 0 in x_shape[-2:]:
        raise ShapeError(f"x is {x_shape}; it must be [N, C, H, W] or [C, H, W], with H and W at least 1")
    if len(weight_shape) != 4 or 0 in weight_shape[-2:]:
        raise ShapeError(f"weight is {weight_shape}; it must be [O, C, R, S], with R and S at least 1")
    if x_shape[-3] != weight_shape[1]:
        raise ShapeError(
            f"x is {x_shape} and weight is {weight_shape}; their channels, {x_shape[-3]} and "
            f"{weight_shape[1]}, must be equal: the axes are [N, C, H, W] and [O, C, R, S] in any layout, "
            "and there are no groups"
        )
    if weight.layout.dtype is not x.layout.dtype:
        raise ShapeError(f"x is {x.layout.dtype} and weight is {weight.layout.dtype}; convert one to match")
    require_dtype(x, HALF_DTYPES)
    if bias:
        require_shape(bias, "one for each filter", weight_shape[:1])
        require_dtype(bias, FLOAT_DTYPES)


def _check_limits(weight_shape: tuple[int, ...], result_shape: tuple[int, ...]) -> None:
    filters, channels, rows, cols = weight_shape
    if max(filters, channels) > MAX_CHANNELS or rows * cols * (channels + CHUNK) > MAX_EXTENT:
        raise UnsupportedError(
            f"weight is {weight_shape}; the limits are {MAX_CHANNELS} filters or channels, and 2^31 "
            "elements in a filter"
        )
    if (pixels := math.prod(result_shape) // filters) > MAX_EXTENT:
        raise UnsupportedError(f"the result has {pixels} pixels; the limit is {MAX_EXTENT}: split the batch")


def _pair(name: str, value: Any, least: int, alternatives: str = "") -> tuple[int, int]:
    """As in torch, one number serves both axes, in a sequence or not."""
    if type(value) is int and least <= value <= MAX_EXTENT:
        return value, value
    given = value if isinstance(value, tuple | list) else (value,)
    try:
        numbers = [operator.index(number) for number in given if not isinstance(number, bool)]
    except TypeError:
        numbers = []
    if len(numbers) != len(given) or len(numbers) not in (1, 2) or min(numbers) < least:
        raise ShapeError(
            f"{name} is {value!r}; it must be {alternatives}an integer from {least} up, or a pair"
        )
    if max(numbers) > MAX_EXTENT:
        raise UnsupportedError(f"{name} is {value!r}; the limit is {MAX_EXTENT}")
    return numbers[0], numbers[-1]


def sweeps_of(
    x_shape: tuple[int, ...], weight_shape: tuple[int, ...], stride: Any, padding: Any, dilation: Any
) -> tuple[Sweep, Sweep]:
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    by_name = padding if isinstance(padding, str) and padding in ("valid", "same") else None
    paddings = (0, 0) if by_name else _pair("padding", padding, 0, "'valid', 'same', ")
    if by_name == "same" and strides != (1, 1):
        raise ShapeError(f"padding is 'same' and stride is {stride!r}; 'same' needs a stride of 1")

    def along(axis: int, name: str) -> Sweep:
        size, taps = x_shape[axis], weight_shape[axis]
        reach = (taps - 1) * dilations[axis]
        before, after = (reach // 2, reach - reach // 2) if by_name == "same" else (paddings[axis],) * 2
        padded = before + size + after
        if padded <= reach:
            raise ShapeError(
                f"x has a {name} of {size}, and {padded} with padding; it must be at least {reach + 1}, "
                f"the span of weight's {taps} taps with dilation {dilations[axis]}"
            )
        if padded > MAX_EXTENT:
            raise UnsupportedError(f"x has a {name} of {padded} with padding; the limit is {MAX_EXTENT}")
        outputs = (padded - reach - 1) // strides[axis] + 1
        return Sweep(taps, outputs, strides[axis], dilations[axis] if taps > 1 else 1, before, after)

    return along(-2, "height"), along(-1, "width")


CONV2D = Op(conv2d, _lower, _results, varying={})
