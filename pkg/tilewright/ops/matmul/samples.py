"""Sample matmuls, and their answers in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from tilewright.core.call import Call
from tilewright.core.hints import Activation, Precision
from tilewright.core.layout import WIDEST_ALIGNMENT, Layout
from tilewright.core.row import PADDINGS, FloatDType, Padded, Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT_DTYPES, DType
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.fp8.samples import multiply_in_fp8
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.quantized.samples import EVERY_PACKING, Weights, cells_of, every_loop, packed
from tilewright.gemm.samples import finish, layout_of, matrices, multiply, pitch_unit
from tilewright.gemm.stream_k import StreamK
from tilewright.hardware import Gpu
from tilewright.ops.matmul import LINEAR, MATMUL


@dataclass(frozen=True, kw_only=True)
class MatmulRow(Row):
    dtype: DType = BFLOAT16
    layout: Literal["nt", "nn", "tn", "tt"] = "nt"
    batch: int = 1
    m: int
    n: int
    k: int
    precision: Precision = "strict"
    bias: bool = detail(False)
    activation: Activation | None = detail(None)
    out_dtype: FloatDType | None = detail(None)  # by default, the operands'
    padded: Padded = detail("none")
    shared: Literal["none", "a", "b"] = detail("none")  # the operand that is one matrix for the whole batch
    residual: bool = detail(False)  # of the result's dtype and layout
    weights: Weights | None = detail(None)  # if b is quantised, and so one matrix as nt
    group_size: int | None = detail(None)

    def call(self) -> Call:
        pad_to, out_dtype = pitch_unit(self.dtype, self.padded, "operands"), self.out_dtype or self.dtype
        a = matrices(self.dtype, self.batch, self.m, self.k, self.layout[0] == "t", pad_to)
        b = matrices(self.dtype, self.batch, self.k, self.n, self.layout[1] == "t", pad_to)
        if self.shared == "a":
            a = a._replace(strides=(0, *a.strides[1:]))
        elif self.shared == "b":
            # Without a gap between a's matrices, they would be one taller matrix.
            a = a._replace(strides=(a.strides[0] + WIDEST_ALIGNMENT, *a.strides[1:]))
            b = b._replace(strides=(0, *b.strides[1:]))
        out_pad_to = pitch_unit(out_dtype, self.padded, "out")
        out = matrices(out_dtype, self.batch, self.m, self.n, pad_to=out_pad_to)
        if self.weights and (self.layout, self.dtype.size) != ("nt", 2):
            raise ShapeError(f"weights is {self.weights}, which takes the layout nt, in float16 or bfloat16")
        if self.precision == "fp8" and self.weights != "fp8":
            raise ShapeError(f"precision is fp8 and weights is {self.weights or 'empty'}; it must be fp8 too")
        weight = self.weights and packed(self.weights, self.group_size, self.dtype, self.n, self.k)
        return (LINEAR if weight else MATMUL).describe(
            a,
            weight or b,
            bias=Layout.dense(self.dtype, [self.n]) if self.bias else None,
            activation=self.activation,
            out_dtype=self.out_dtype,
            precision=self.precision,
            residual=out if self.residual else None,
            out=out if out_pad_to > 1 else None,
        )

    @classmethod
    def nearest(cls, problem: MatmulProblem, call: Call) -> Row:
        if problem.precision == "fp16":
            raise UnsupportedError("float16 accumulation is chosen by CONFIGS=, not by a workload")
        batch, m, n, k = problem.sizes
        if quantizing := getattr(problem, "quantizing", None):
            problem = replace(
                problem, a=quantizing.x, b=problem.b._replace(dtype=call.packings["weight"]), precision="fp8"
            )
            k = problem.a.cols
        shared = [name for name in "ab" if batch > 1 and not any(getattr(problem, name).batch_strides)]
        cells: dict[str, Any] = {
            "precision": problem.precision,
            "bias": problem.bias is not None,
            "activation": problem.activation,
            "out_dtype": None if problem.c.dtype is problem.a.dtype else problem.c.dtype,
            "shared": shared[0] if shared else "none",
            "residual": problem.residual is not None,
            **cells_of(problem.b.dtype),
        }
        row = cls(dtype=problem.a.dtype, layout=layout_of(problem), batch=batch, m=m, n=n, k=k, **cells)
        return row.matched_to(problem, padded=PADDINGS)


def _quantized_cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    dtype, tile_m, tile_n, tile_k = kernel.dtype, kernel.tile_m, kernel.tile_n, kernel.tile_k

    def call(packing: Any, m: int, n: int, k: int, scales: DType = dtype, **options: Any) -> Call:
        return LINEAR.describe(
            matrices(dtype, 1, m, k), packed(packing[0], packing[1], scales, n, k), **options
        )

    # Each decoder, on more k-blocks than stages; and each type of scale.
    for index, packing in enumerate(EVERY_PACKING):
        m, k = (3, tile_m + 17)[index % 2], (kernel.stages + 1) * tile_k + 32
        yield call(packing, m, (gpu.sms if index == 0 else 1) * tile_n + 9, k, FLOAT_DTYPES[(index + 1) % 3])
    bias, residual = Layout.dense(FLOAT32, [40]), matrices(dtype, 1, 16, 40)
    yield call(("int4", 64), 16, 40, 64, bias=bias, activation="relu", residual=residual, out_dtype=FLOAT32)
    yield call(("fp8", 128), 1, 1, 3)
    # A narrow tile for each SM.
    yield call(("int4_zeros", 32), 5, gpu.sms * tile_n * 3 // 4 - 7, 128)
    yield call(("int4_zeros", 128), tile_m, tile_n, 4096)
    yield from (MatmulRow(m=m, **cells).call() for m, cells in every_loop(kernel, gpu))


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    if kernel.loader.decodes:
        yield from _quantized_cases(kernel, gpu)
        return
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
    yield call(2, m, n, k, bias=Layout.dense(other_dtype, [n]), residual=matrices(dtype, 2, m, n))
    yield call(2, m, n + 1, k, bias=Layout.dense(FLOAT32, [n + 1]), activation="gelu", out_dtype=FLOAT32)
    yield call(2, m, n + 1, k, activation="silu", out=None, residual=matrices(FLOAT32, 2, m, n + 1))
    yield call(2, m, n, k, activation="gelu_tanh", out=matrices(dtype, 2, m, n, transposed=True))

    # What only a general loader takes.
    yield call(2, tile_m + 1, tile_n + 1, 2 * tile_k + 1, pad_to=1)
    yield call(1, 3, 5, 0)
    # Rows of A alone at every offset from 16 bytes, which end on each side of a k-block's last chunk.
    for edge in (-7, 3) if kernel.loader.realigns else ():
        batch, m, k = gpu.sms // 2 if edge > 0 else 1, 2 * tile_m + edge, (kernel.stages + 1) * tile_k + edge
        a = matrices(dtype, batch, m, k, transposed=kernel.layout[0] == "t")
        yield MATMUL.describe(a, matrices(dtype, batch, k, tile_n, kernel.layout[1] == "t", pad_to=16))

    deep = max(2 * kernel.stages + 1, 2048 // tile_k) * tile_k
    yield call(1, tile_m, tile_n, deep)
    yield call(
        1, tile_m, tile_n, deep // 2, activation="relu", residual=matrices(other_dtype, 1, tile_m, tile_n)
    )
    # A lone tile so deep that stream-K cuts it on any GPU.
    if isinstance(kernel.scheduler, StreamK):
        yield call(1, 24, tile_n - 8, 4 * deep, bias=Layout.dense(dtype, [tile_n - 8]))


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    """For operands of three axes, as rows and cases have."""
    batches, rows, cols = window
    a, b, bias, residual = operands
    problem: Any = call.lower().problems[0]
    right = load(b[cols]).T if call.op is LINEAR else load(b[batches, :, cols])
    if call.options["precision"] == "fp8":
        product = multiply_in_fp8(Expected(load(a[batches, rows]), 0.0), right, call.packings["weight"])
    else:
        product = multiply(load(a[batches, rows]), right, problem.precision)
    activated = finish(product, None if bias is None else load(bias[cols]), problem.activation)
    return activated if residual is None else finish(activated, load(residual[window]), None)


SAMPLES = Samples(MatmulRow, cases, reference)
