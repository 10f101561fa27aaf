"""Sample quantisations to fp8, and their codes and scales in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.row import FloatDType, Row
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.gemm.fp8 import SCALE_BLOCK
from tilewright.gemm.fp8.samples import scales_of
from tilewright.hardware import Gpu
from tilewright.ops.quantize_fp8 import QUANTIZE_FP8


@dataclass(frozen=True, kw_only=True)
class QuantizeRow(Row):
    dtype: FloatDType
    scales: Literal["block", "row"] = "block"
    m: int
    k: int

    def call(self) -> Call:
        return QUANTIZE_FP8.describe(Layout.dense(self.dtype, (self.m, self.k)), scales=self.scales)


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    """Teams of a few lanes, of some warps and of a block; ragged ends; and a row that no block can hold."""
    longest = kernel.threads * kernel.thread_vectors * 4
    for dtype, m, k in ((BFLOAT16, 37, 1000), (FLOAT16, 5, 131), (FLOAT32, 2, longest + 12)):
        for scales in ("block", "row"):
            yield QuantizeRow(dtype=FloatDType(dtype), scales=scales, m=m, k=k).call()


def chosen_operands(call: Call, random: Any) -> dict[str, Any]:
    """Among small integers, every block would have the same scale."""
    shape = call.operands[0].shape  # type: ignore[union-attr]
    return {"x": random.standard_normal(shape, "float32")}


def _quantized(call: Call, x: Any, window: Window) -> tuple[Any, Any]:
    """The quotients and the scales of the window's rows."""
    rows, k = load(x[window[:-1]]), x.shape[-1]
    width = SCALE_BLOCK if call.options["scales"] == "block" else k
    scale = scales_of(rows, width)
    return rows / scale.repeat(width, axis=-1)[..., :k], scale


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    quotients = _quantized(call, operands[0], window)[0][..., window[-1]]
    # A quotient is first rounded to float32.
    return Expected(quotients, abs(quotients) * 2.0**-24)


def further_references(call: Call, operands: tuple[Any, ...], window: Window) -> list[Expected]:
    return [Expected(_quantized(call, operands[0], window)[1][..., window[-1]], 0.0)]


SAMPLES = Samples(QuantizeRow, cases, reference, chosen_operands, further_references, in_workloads=False)
