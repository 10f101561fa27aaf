"""Sample fp8 matmuls, and their answers in float64."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.row import PADDINGS, FloatDType, Padded, Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.core.tile import ceil_div, round_up
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E8M0, FLOAT16, FLOAT32, DType
from tilewright.gemm.fp8 import SCALE_BLOCK, ScaledMatmulProblem
from tilewright.gemm.fp8.samples import SUM_ERROR
from tilewright.gemm.samples import finish, layout_of, pitch_unit
from tilewright.hardware import Gpu
from tilewright.ops.scaled_matmul import SCALED_MATMUL

SCALES = ("tensor", "row", "block")


@dataclass(frozen=True, kw_only=True)
class ScaledMatmulRow(Row):
    dtype: DType = FLOAT8_E4M3
    scales: Literal["tensor", "row", "block"] = "tensor"
    layout: Literal["nt", "nn", "tn", "tt"] = "nt"
    m: int
    n: int
    k: int
    bias: bool = detail(False)
    out_dtype: FloatDType = detail(BFLOAT16)
    padded: Padded = detail("none")
    scale_dtype: DType = detail(FLOAT32)  # of b's scales, which a checkpoint holds

    def call(self) -> Call:
        options: dict[str, Any] = {"layout": self.layout, "out_dtype": self.out_dtype}
        if self.bias:
            options["bias"] = Layout.dense(self.out_dtype, [self.n])
        if (unit := pitch_unit(self.out_dtype, self.padded, "out")) > 1:
            options["out"] = Layout(self.out_dtype, (self.m, self.n), (round_up(self.n, unit), 1))
        pad_to = pitch_unit(self.dtype, self.padded, "operands")
        return _call(
            self.scales,
            self.m,
            self.n,
            self.k,
            self.dtype,
            pad_to,
            scale_dtypes=(FLOAT32, self.scale_dtype),
            **options,
        )

    @classmethod
    def nearest(cls, problem: ScaledMatmulProblem, call: Call) -> Row:
        _, m, n, k = problem.sizes
        by_row = problem.scale_a.row_stride or problem.scale_b.row_stride
        scales: Any = "block" if problem.blockwise else "row" if by_row else "tensor"
        details: dict[str, Any] = {"bias": problem.bias is not None, "out_dtype": problem.c.dtype}
        details["scale_dtype"] = min(problem.scale_b.dtype, problem.scale_a.dtype, key=lambda one: one.bits)
        row = cls(scales=scales, layout=layout_of(problem), m=m, n=n, k=k, **details)
        return row.matched_to(problem, padded=PADDINGS)


def _call(
    scales: str,
    m: int,
    n: int,
    k: int,
    dtype: DType = FLOAT8_E4M3,
    pad_to: int = 1,
    layout: str = "nt",
    scale_dtypes: tuple[DType, DType] = (FLOAT32, FLOAT32),
    **options: Any,
) -> Call:
    def stored(rows: int, cols: int, transposed: bool) -> Layout:
        if transposed:
            return stored(cols, rows, False).permuted((1, 0))
        return Layout.dense(dtype, (rows, round_up(cols, pad_to)))._replace(shape=(rows, cols))

    k_blocks, n_blocks = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
    shapes = {"tensor": ((), ()), "row": ((m, 1), (1, n)), "block": ((m, k_blocks), (k_blocks, n_blocks))}
    scale_a, scale_b = map(Layout.dense, scale_dtypes, shapes[scales])
    a, b = stored(m, k, layout[0] == "t"), stored(k, n, layout[1] == "t")
    return SCALED_MATMUL.describe(a, b, scale_a, scale_b, **options)


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    tile_m, tile_n, tile_k = kernel.tile_m, kernel.tile_n, kernel.tile_k
    call = functools.partial(_call, layout=kernel.layout, pad_to=16)
    for scales in ("row", "block"):
        # More tiles than SMs, and a k-block count that shifts the phase.
        yield call(scales, (gpu.sms // 2 + 3) * tile_m + 5, 2 * tile_n + 8, kernel.stages * tile_k + 16)
        for edge in (-1, 0, 1):
            yield call(scales, tile_m + edge, tile_n + edge, 2 * SCALE_BLOCK + edge)
        yield call(scales, 5, 300, 144, bias=Layout.dense(FLOAT32, [300]), out_dtype=FLOAT32)
        yield call(scales, 70, 136, 272, scale_dtypes=(BFLOAT16, FLOAT8_E8M0))
        # What only a general loader takes.
        yield call(scales, tile_m + 1, tile_n + 1, 2 * SCALE_BLOCK + 1, layout="tn", pad_to=1)
    yield call("tensor", 1, 8, 16, bias=Layout.dense(FLOAT16, [8]), out_dtype=FLOAT16)
    yield call("row", 3, 5, 0)
    for scales in SCALES:
        yield call(scales, tile_m, tile_n, 2048)


def chosen_operands(call: Call, random: Any) -> dict[str, Any]:
    """e8m0 has neither a sign nor a zero."""
    layouts = {name: operand.layout for name, operand in call.named.items() if operand}
    return {
        name: 2.0 ** random.integers(3, size=one.shape)
        for name, one in layouts.items()
        if one.dtype is FLOAT8_E8M0
    }


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    import numpy as np

    rows, cols = window
    a, b, scale_a, scale_b, bias = operands
    (m, k), n = a.shape, b.shape[1]
    problem: Any = call.lower().problems[0]
    left, right = load(scale_a), load(scale_b)
    if problem.blockwise:
        left = left[rows].repeat(SCALE_BLOCK, 1)[:, :k]
        right = right.repeat(SCALE_BLOCK, 1)[:, :n][:, cols].repeat(SCALE_BLOCK, 0)[:k]
    else:
        left = np.broadcast_to(left.reshape(-1, 1), (m, 1))[rows]
        right = np.broadcast_to(right.reshape(1, -1), (1, n))[:, cols]
    left, right = load(a[rows]) * left, load(b[:, cols]) * right

    exact = all((x == x.round()).all() for x in (left, right))
    tolerance = 0.0 if exact else SUM_ERROR * (np.abs(left) @ np.abs(right))
    return finish(Expected(left @ right, tolerance), None if bias is None else load(bias[cols]), None)


SAMPLES = Samples(ScaledMatmulRow, cases, reference, chosen_operands)
