"""Sample norms, and their answers in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.row import FloatDType, Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.hardware import Gpu
from tilewright.ops.rms_norm import RMS_NORM, NormProblem

# Relative: the roundings of the sum and of three products, and the error of an approximate root.
TOLERANCE = 2.0**-19


@dataclass(frozen=True, kw_only=True)
class NormRow(Row):
    dtype: FloatDType = FloatDType(BFLOAT16)  # noqa: RUF009
    m: int
    n: int
    weighted: bool = detail(True)
    weight_dtype: FloatDType | None = detail(None)  # by default that of x

    def call(self) -> Call:
        weight = Layout.dense(self.weight_dtype or self.dtype, [self.n]) if self.weighted else None
        return RMS_NORM.describe(Layout.dense(self.dtype, (self.m, self.n)), weight)

    @classmethod
    def nearest(cls, problem: NormProblem, call: Call) -> Row:
        x, weight = problem.x, problem.weight
        other = FloatDType(weight.dtype) if weight and weight.dtype is not x.dtype else None
        return cls(
            dtype=FloatDType(x.dtype), m=problem.lines, n=x.cols, weighted=bool(weight), weight_dtype=other
        )


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    dtype = FLOAT32 if kernel.is_general else BFLOAT16
    # Teams of one thread, part of a warp, several warps and the whole block, each with a ragged last pass.
    for rows, cols in ((2 * gpu.sms + 1, 8), (37, 136), (2 * gpu.sms + 1, 1032), (2, 8184), (2, 20001)):
        yield RMS_NORM.describe(Layout.dense(dtype, (rows, cols)), Layout.dense(dtype, [cols]), eps=0.5)
    yield RMS_NORM.describe(Layout.dense(FLOAT16, (2, 5, 3, 64), order=(0, 2, 1, 3)), eps=0.5)
    for narrow, other in ((FLOAT16, FLOAT32), (BFLOAT16, FLOAT16)):
        x, weight = Layout.dense(narrow, (9, 77)), Layout.dense(other, [77])
        yield RMS_NORM.describe(x, weight, weight_offset=1.0)
        yield RMS_NORM.describe(x._replace(strides=(1, 9)), weight._replace(strides=(-2,)))


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    (x, weight), cols = operands, window[-1]
    rows = load(x[window[:-1]])
    values = rows[..., cols] / ((rows * rows).mean(-1, keepdims=True) + call.options["eps"]) ** 0.5
    if weight is not None:
        values *= load(weight[cols]) + call.options["weight_offset"]
    return Expected(values, abs(values) * TOLERANCE)


SAMPLES = Samples(NormRow, cases, reference)
