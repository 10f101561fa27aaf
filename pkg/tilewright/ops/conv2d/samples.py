"""Sample convolutions, and their answers in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.core.call import Call
from tilewright.core.hints import Activation
from tilewright.core.layout import Layout
from tilewright.core.row import Count, Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.core.tile import ceil_div, round_up
from tilewright.dtypes import BFLOAT16, FLOAT32, DType
from tilewright.gemm.samples import finish, multiply
from tilewright.hardware import Gpu
from tilewright.ops.conv2d import CONV2D, is_channels_last, result_strides, sweeps_of
from tilewright.ops.conv2d.images import CHUNK

NO_PADDING = Count(0)


@dataclass(frozen=True, kw_only=True)
class ConvRow(Row):
    """Filter, stride, padding and dilation serve both axes, unless the width has a column of its own."""

    dtype: DType = BFLOAT16
    layout: Literal["nhwc", "nchw"] = "nhwc"  # of x, and by default of the weight
    batch: int = 1
    height: int
    width: int
    in_channels: int
    out_channels: int
    filter: int
    stride: int = 1
    padding: Count = NO_PADDING
    dilation: int = 1
    filter_width: int | None = None
    stride_width: int | None = None
    padding_width: Count | None = None
    dilation_width: int | None = None
    bias: bool = detail(False)
    activation: Activation | None = detail(None)
    weight_layout: Literal["nhwc", "nchw"] | None = detail(None)
    same_padding: bool = detail(False)  # in place of `padding`: an even filter gets more after than before

    def pair(self, column: str) -> tuple[int, int]:
        down, across = getattr(self, column), getattr(self, f"{column}_width")
        return down, down if across is None else across

    @property
    def options(self) -> dict[str, tuple[int, int]]:
        return {column: self.pair(column) for column in ("stride", "padding", "dilation")}

    def call(self) -> Call:
        x = self.batch, self.in_channels, self.height, self.width
        weight = self.out_channels, self.in_channels, *self.pair("filter")
        return CONV2D.describe(
            images(self.dtype, x, self.layout == "nhwc"),
            images(self.dtype, weight, (self.weight_layout or self.layout) == "nhwc"),
            Layout.dense(self.dtype, [self.out_channels]) if self.bias else None,
            activation=self.activation,
            **self.options | ({"padding": "same"} if self.same_padding else {}),
        )

    @classmethod
    def nearest(cls, problem: Any, call: Call) -> Row:
        """From the call: the problem may have merged a filter's taps, or cut the images into bands."""
        x, weight, bias = call.operands
        assert x and weight
        geometry = (call.options[name] for name in ("stride", "padding", "dilation"))
        sweeps = sweeps_of(x.shape, weight.shape, *geometry)
        down, across = (
            {"filter": one.taps, "stride": one.stride, "padding": one.after, "dilation": one.dilation}
            for one in sweeps
        )
        cells: dict[str, Any] = down | {
            f"{name}_width": size for name, size in across.items() if size != down[name]
        }
        batch, channels, height, width = (1, *x.shape)[-4:]
        channels_last = any(is_channels_last(one.shape, one.strides) for one in (x, weight))
        row = cls(
            dtype=x.dtype,
            layout="nhwc" if channels_last else "nchw",
            batch=batch,
            height=height,
            width=width,
            in_channels=channels,
            out_channels=weight.shape[0],
            bias=bias is not None,
            activation=problem.activation,
            same_padding=any(one.before != one.after for one in sweeps),
            **cells,
        )
        other = "nchw" if channels_last else "nhwc"
        return row.matched_to(problem, weight_layout=(None, other, row.layout), layout=(row.layout, other))


def images(dtype: DType, shape: tuple[int, ...], channels_last: bool = True, pad_to: int = 1) -> Layout:
    count, channels, *plane = shape
    return Layout(dtype, shape, result_strides((count, round_up(channels, pad_to), *plane), channels_last))


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    dtype, tile_m, tile_n, tile_k = kernel.dtype, kernel.tile_m, kernel.tile_n, kernel.tile_k

    def call(
        x: tuple[int, ...], filters: int, taps: tuple[int, int], last: bool = True, **options: Any
    ) -> Call:
        weight = images(dtype, (filters, x[1], *taps), last)
        return CONV2D.describe(images(dtype, x, last, pad_to=CHUNK), weight, **options)

    # More tiles than run at once, which straddle rows and images, and more k-blocks than stages.
    count = ceil_div((gpu.sms * kernel.blocks_per_sm // 2 + 1) * tile_m, 5 * 11)
    yield call((count, tile_k, 9, 11), tile_n + 8, (3, 3), stride=(2, 1), padding=1)
    yield call((count, 8, 5, 12), tile_n + 8, (1, 2), activation="relu")
    for edge in (-1, 0, 1):
        yield call((1, tile_k + edge, 2, tile_m + edge), tile_n + edge, (2, 1))

    # No two numbers alike, with each way through the epilogue.
    geometry: dict[str, Any] = {"stride": (2, 3), "padding": (4, 1), "dilation": (3, 2)}
    yield call((3, 16, 7, 10), 24, (3, 2), bias=Layout.dense(dtype, [24]), activation="relu", **geometry)
    yield call((2, 8, 5, 4), 9, (2, 4), bias=Layout.dense(FLOAT32, [9]), activation="gelu", padding="same")
    # Packed and unpacked; a stem; a ViT's patches; and what is beyond TMA.
    yield call((2, 20, 5, 7), 19, (2, 2), last=False, padding=(0, 1))
    yield call((2, 3, 9, 12), 16, (7, 7), stride=2, padding=3)
    yield call((2, 3, 32, 48), 16, (16, 16), last=False, stride=16)
    yield call((1, 8, 3, 300), 8, (1, 3), stride=(1, 9), dilation=140, padding=(0, 130))

    # One tile of long windows, whose K is split.
    yield call((1, 8 * tile_k, 3, 4), 24, (3, 3), padding=1, bias=Layout.dense(dtype, [24]))


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    """For an x of four axes, as rows and cases have."""
    import numpy as np

    batch, filters, *places = window
    x, weight, bias = operands
    options = dict(call.options)
    activation = options.pop("activation")
    down, across = sweeps_of(x.shape, weight.shape, **options)
    padded = np.pad(
        load(x[batch]), [(0, 0), (0, 0), (down.before, down.after), (across.before, across.after)]
    )
    rows, cols = (
        np.arange(sweep.outputs)[place, None] * sweep.stride + np.arange(sweep.taps) * sweep.dilation
        for sweep, place in zip((down, across), places, strict=True)
    )
    weights = load(weight[filters])

    def of_image(image: Any) -> Expected:
        windows = image[:, rows.T[:, None, :, None], cols.T[None, :, None, :]]  # [C, R, S, P, Q]
        product = multiply(weights.reshape(len(weights), -1), windows.reshape(-1, len(rows) * len(cols)))
        return finish(product, None if bias is None else load(bias[filters])[:, None], activation)

    shape = len(padded), len(weights), len(rows), len(cols)
    answers = [np.broadcast_arrays(*of_image(image)) for image in padded]
    return Expected(*(np.stack(parts).reshape(shape) for parts in zip(*answers, strict=True)))


SAMPLES = Samples(ConvRow, cases, reference)
