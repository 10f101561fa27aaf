"""Sample gated layers, and their answers in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.core.call import Call
from tilewright.core.layout import WIDEST_ALIGNMENT, Layout
from tilewright.core.row import PADDINGS, Padded, Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, DType
from tilewright.gemm.fp8.samples import multiply_in_fp8
from tilewright.gemm.quantized.samples import Weights, cells_of, every_loop, packed
from tilewright.gemm.samples import finish, matrices, multiply, pitch_unit
from tilewright.hardware import Gpu
from tilewright.ops.gated_linear import GATED_LINEAR
from tilewright.ops.gated_linear.problem import GatedProblem


@dataclass(frozen=True, kw_only=True)
class GatedLinearRow(Row):
    dtype: DType = BFLOAT16
    batch: int = 1  # of matrices of x that do not make one taller matrix
    m: int
    n: int  # the result's columns, which are the rows of each weight
    k: int
    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "none"] = detail("silu")
    padded: Padded = detail("none")
    weights: Weights | None = detail(None)  # if they are quantised
    group_size: int | None = detail(None)
    precision: Literal["strict", "fp8"] = detail("strict")

    def call(self) -> Call:
        pad_to = pitch_unit(self.dtype, self.padded, "operands")
        out_pad_to = pitch_unit(self.dtype, self.padded, "out")
        x = matrices(self.dtype, self.batch, self.m, self.k, pad_to=pad_to)
        weight: Any = _weight(self.dtype, self.n, self.k, x.strides[1])
        if self.weights:
            weight = packed(self.weights, self.group_size, self.dtype, self.n, self.k)
        out = matrices(self.dtype, self.batch, self.m, self.n, pad_to=out_pad_to) if out_pad_to > 1 else None
        activation = None if self.activation == "none" else self.activation
        x = _apart(x) if self.batch > 1 else x
        return GATED_LINEAR.describe(
            x, weight, weight, activation=activation, precision=self.precision, out=out
        )

    @classmethod
    def nearest(cls, problem: GatedProblem, call: Call) -> Row:
        batch, m, _, k = problem.sizes
        if call.options["precision"] == "fp8":  # whose two matmuls give the same row
            x, gate = call.operands[0], call.packings["gate"]
            details = {"activation": call.options["activation"] or "none", **cells_of(gate)}
            return cls(dtype=x.dtype, m=m, n=problem.c.cols, k=gate.shape[1], precision="fp8", **details)  # type: ignore[union-attr]
        cells: dict[str, Any] = {"activation": problem.activation or "none", **cells_of(problem.b.dtype)}
        row = cls(dtype=problem.a.dtype, batch=batch, m=m, n=problem.c.cols, k=k, **cells)
        return row.matched_to(problem, padded=PADDINGS)


def _weight(dtype: DType, n: int, k: int, pitch: int) -> Layout:
    return Layout(dtype, (n, k), (pitch, 1))


def _apart(x: Layout) -> Layout:
    """Without a gap between its matrices, they would be one taller matrix."""
    return x._replace(strides=(x.strides[0] + WIDEST_ALIGNMENT, *x.strides[1:]))


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    dtype, tile_m, cols, tile_k = kernel.dtype, kernel.tile_m, kernel.tile_n // 2, kernel.tile_k

    def call(batch: int, m: int, n: int, k: int, activation: str | None = "relu", **options: Any) -> Call:
        options.setdefault("out", matrices(dtype, batch, m, n, pad_to=16))
        # `up` is every other row of a larger array.
        operands = _apart(matrices(dtype, batch, m, k)), _weight(dtype, n, k, k), _weight(dtype, n, k, 2 * k)
        return GATED_LINEAR.describe(*operands, activation=activation, **options)

    if kernel.loader.decodes:
        for weights, m, n, k in (
            ("nvfp4", 5, gpu.sms * cols + 9, 144),
            ("fp8", 49, 24, 136),
            ("int4", 16, cols, 1024),
        ):
            weight = packed(weights, None, dtype, n, k)  # type: ignore[arg-type]
            yield GATED_LINEAR.describe(matrices(dtype, 1, m, k), weight, weight, activation="relu")
        yield from (GatedLinearRow(m=m, **cells).call() for m, cells in every_loop(kernel, gpu))
        return

    # More tiles than SMs, an odd number along each side, and a k-block count that shifts the phase.
    yield call(gpu.sms // 4 + 1, 2 * tile_m + 5, 2 * cols + 8, kernel.stages * tile_k + 8)
    yield call(1, tile_m - 1, cols - 1, tile_k - 8, None)
    yield call(1, tile_m, cols, tile_k, "silu")
    yield call(1, tile_m + 1, cols + 1, tile_k + 8, "gelu", out=None)
    yield call(2, 3, 8, 8, "gelu_tanh", out=matrices(dtype, 2, 3, 8, transposed=True))
    yield call(1, tile_m, cols, max(2 * kernel.stages + 1, 1024 // tile_k) * tile_k)


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    """For an x of three axes, as rows and cases have."""
    import numpy as np

    batches, rows, cols = window
    x, *weights = operands
    left, rights = load(x[batches, rows]), [load(weight[cols]).T for weight in weights]
    if call.options["precision"] == "fp8":
        pairs = zip(rights, (call.packings["gate"], call.packings["up"]), strict=True)
        gates, ups = (multiply_in_fp8(Expected(left, 0.0), right, packing) for right, packing in pairs)
    else:
        gates, ups = (multiply(left, right) for right in rights)
    gates = finish(gates, None, call.options["activation"])
    values = gates.values * ups.values
    carried = gates.tolerance * (np.abs(ups.values) + ups.tolerance) + np.abs(gates.values) * ups.tolerance
    return Expected(values, carried + np.abs(values) * 2.0**-24)


SAMPLES = Samples(GatedLinearRow, cases, reference)
