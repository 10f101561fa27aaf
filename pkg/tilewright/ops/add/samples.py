"""Sample additions, and their answers in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.call import Call
from tilewright.core.layout import WIDEST_ALIGNMENT, Layout
from tilewright.core.row import PADDINGS, Padded, Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.core.tile import round_up
from tilewright.dtypes import BFLOAT16, DType
from tilewright.hardware import Gpu
from tilewright.ops.add import ADD, AddProblem


@dataclass(frozen=True, kw_only=True)
class AddRow(Row):
    dtype: DType = BFLOAT16
    m: int
    n: int
    padded: Padded = detail("none")  # without a gap after each row, the rows would be one

    def call(self) -> Call:
        dense = Layout.dense(self.dtype, (self.m, self.n))
        gapped = dense._replace(strides=(round_up(self.n + 1, WIDEST_ALIGNMENT // self.dtype.size), 1))
        operand = gapped if self.padded in ("operands", "all") else dense
        return ADD.describe(operand, operand, out=gapped if self.padded in ("out", "all") else None)

    @classmethod
    def nearest(cls, problem: AddProblem, call: Call) -> Row:
        m, n = math.prod(problem.batches) * problem.c.rows, problem.c.cols
        # Rows that were merged into one are told apart again, since their number decides the range.
        if m == 1 and n % problem.width == 0:
            m, n = n // problem.width, problem.width
        row = cls(dtype=problem.c.dtype, m=m, n=n)
        return row.matched_to(problem, padded=PADDINGS)


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    def dense(*shape: int) -> Layout:
        return Layout.dense(kernel.dtype, shape)

    def padded(*shape: int) -> Layout:
        """With a gap after each axis, so that no two can be merged."""
        return dense(*(size + 1 for size in shape[:-1]), shape[-1] // 8 * 8 + 8)._replace(shape=shape)

    for shape in ((15, 248), (17, 264), (300, 8), (3, 2, 5, 24), (5, 7), (33, 257)):
        yield ADD.describe(padded(*shape), padded(*shape), out=padded(*shape))
    for size in (1, 4095, 4104):
        yield ADD.describe(dense(size), dense(size))
    yield ADD.describe(dense(40, 24), dense(24, 40).permuted((1, 0)))
    yield ADD.describe(dense(1000)._replace(alignment=kernel.dtype.size), dense(1000)._replace(strides=(0,)))
    yield ADD.describe(dense(2 * gpu.sms + 1, 4352), dense(2 * gpu.sms + 1, 4352))


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    a, b = operands
    return Expected(load(a[window]) + load(b[window]), 0.0)


SAMPLES = Samples(AddRow, cases, reference)
