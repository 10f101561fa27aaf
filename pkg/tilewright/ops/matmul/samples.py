"""Sample matmuls, and their answers in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.row import Row
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.errors import UnsupportedError
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.samples import finish, layout_of, matrices, multiply
from tilewright.hardware import Gpu
from tilewright.ops.matmul import MATMUL


@dataclass(frozen=True, kw_only=True)
class MatmulRow(Row):
    dtype: DType = BFLOAT16
    layout: Literal["nt", "nn", "tn", "tt"] = "nt"
    batch: int = 1
    m: int
    n: int
    k: int
    precision: Literal["strict", "tf32"] = "strict"

    def call(self) -> Call:
        a = matrices(self.dtype, self.batch, self.m, self.k, transposed=self.layout[0] == "t")
        b = matrices(self.dtype, self.batch, self.k, self.n, transposed=self.layout[1] == "t")
        return MATMUL.describe(a, b, precision=self.precision)

    @classmethod
    def nearest(cls, problem: MatmulProblem, call: Call) -> Row:
        if problem.precision == "fp16":
            raise UnsupportedError("float16 accumulation is chosen by CONFIGS=, not by a workload")
        batch, m, n, k = problem.sizes
        layout = layout_of(problem)
        precision: Any = problem.precision
        return cls(dtype=problem.a.dtype, layout=layout, batch=batch, m=m, n=n, k=k, precision=precision)


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    dtype, tile_m, tile_n, tile_k = kernel.dtype, kernel.tile_m, kernel.tile_n, kernel.tile_k
    precision = "tf32" if kernel.tf32 else "strict"
    other_dtype = FLOAT16 if dtype is BFLOAT16 else BFLOAT16

    def call(batch: int, m: int, n: int, k: int, pad_to: int = 16, **options: Any) -> Call:
        a = matrices(dtype, batch, m, k, transposed=kernel.layout[0] == "t", pad_to=pad_to)
        b = matrices(dtype, batch, k, n, transposed=kernel.layout[1] == "t", pad_to=pad_to)
        options.setdefault("out", matrices(options.get("out_dtype", dtype), batch, m, n, pad_to=16))
        return MATMUL.describe(a, b, precision=precision, **options)

    # More tiles than SMs, an odd number along each side, and a k-block count that shifts the phase.
    yield call(gpu.sms // 4 + 1, 2 * tile_m + 5, 2 * tile_n + 8, kernel.stages * tile_k + 8)
    for edge in (-1, 0, 1):
        yield call(1, tile_m + edge, tile_n + edge, tile_k + edge)
    # The same for cp.async, whose rows must end on 16 bytes.
    if kernel.async_copy and not kernel.tma:
        yield call(gpu.sms + 1, 2 * tile_m + 8, tile_n + 8, kernel.stages * tile_k + 8)
        yield call(1, tile_m - 8, tile_n - 8, tile_k - 8)
    yield call(2, 1, 8, 1)

    # Each way through the epilogue.
    m, n, k = tile_m + (8 if kernel.layout[0] == "t" else 3), tile_n + 8, 24
    yield call(2, m, n, k, bias=Layout.dense(dtype, [n]), activation="relu", out_dtype=other_dtype)
    yield call(2, m, n + 1, k, bias=Layout.dense(FLOAT32, [n + 1]), activation="gelu", out_dtype=FLOAT32)
    yield call(2, m, n + 1, k, activation="silu", out=None)
    yield call(2, m, n, k, activation="gelu_tanh", out=matrices(dtype, 2, m, n, transposed=True))

    # What only a general loader takes.
    yield call(2, tile_m + 1, tile_n + 1, 2 * tile_k + 1, pad_to=1)
    yield call(1, 3, 5, 0)

    yield call(1, tile_m, tile_n, max(2 * kernel.stages + 1, 2048 // tile_k) * tile_k)


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    """For operands of three axes, as rows and cases have."""
    batches, rows, cols = window
    a, b, bias = operands
    problem: Any = call.lower().problems[0]
    product = multiply(load(a[batches, rows]), load(b[batches, :, cols]), problem.precision)
    return finish(product, None if bias is None else load(bias[cols]), problem.activation)


SAMPLES = Samples(MatmulRow, cases, reference)
