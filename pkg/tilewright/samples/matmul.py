"""Sample matmuls, and their answers in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.dtypes import BFLOAT16, DType
from tilewright.hardware import Gpu
from tilewright.kernels.tile import round_up
from tilewright.ops.matmul import MATMUL
from tilewright.runtime.layout import Layout
from tilewright.runtime.op import Call
from tilewright.samples import Expected, Samples, Window
from tilewright.samples._row import Row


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


def matrices(
    dtype: DType, batch: int, rows: int, cols: int, transposed: bool = False, pad_to: int = 1
) -> Layout:
    if transposed:
        return matrices(dtype, batch, cols, rows, pad_to=pad_to).permuted((0, 2, 1))
    return Layout.dense(dtype, (batch, rows, round_up(cols, pad_to)))._replace(shape=(batch, rows, cols))


def trials(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    tile_m, tile_n, tile_k = kernel.tile_m, kernel.tile_n, kernel.tile_k

    def call(batch: int, m: int, n: int, k: int) -> Call:
        a = matrices(kernel.dtype, batch, m, k, transposed=kernel.layout[0] == "t", pad_to=16)
        b = matrices(kernel.dtype, batch, k, n, transposed=kernel.layout[1] == "t", pad_to=16)
        return MATMUL.describe(a, b, out=matrices(kernel.dtype, batch, m, n, pad_to=16))

    # More tiles than SMs, an odd number along each side, and a step count that shifts the ring's phase.
    yield call(gpu.sms // 9 + 1, 2 * tile_m + 5, 2 * tile_n + 8, kernel.stages * tile_k + 8)
    for edge in (-1, 0, 1):
        yield call(1, tile_m + edge, tile_n + 8 * edge, tile_k + edge)
    yield call(2, 1, 8, 1)
    yield call(1, tile_m, tile_n, (2 * kernel.stages + 1) * tile_k)


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    """For operands of three axes, as rows and trials have."""
    import numpy as np

    batches, rows, cols = window
    a = operands[0][batches, rows].numpy().astype(np.float64)
    b = operands[1][batches, :, cols].numpy().astype(np.float64)
    return Expected(a @ b, accumulation_slack(a, b))


def accumulation_slack(a: Any, b: Any) -> Any:
    """Sums of small integers are exact. Otherwise each partial sum may be truncated to float32."""
    import numpy as np

    magnitude = np.abs(a) @ np.abs(b)
    if (a == a.round()).all() and (b == b.round()).all() and magnitude.max(initial=0) < 1 << 24:
        return 0.0
    return magnitude * 2.0**-23 * (4 + np.sqrt(a.shape[-1]))


SAMPLES = Samples(MatmulRow, trials, reference)
