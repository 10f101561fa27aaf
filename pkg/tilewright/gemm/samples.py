"""What the samples of matmul-like ops share: their operands' layouts, and a product in float64."""

from __future__ import annotations

import math
from typing import Any

from tilewright.core.layout import WIDEST_ALIGNMENT, Layout
from tilewright.core.matrices import Matrices
from tilewright.core.row import Padded
from tilewright.core.samples import Expected
from tilewright.core.tile import round_up
from tilewright.dtypes import DType
from tilewright.errors import UnsupportedError
from tilewright.gemm.problem import MatmulProblem


def layout_of(problem: MatmulProblem) -> Any:
    return ("t" if is_transposed(problem.a) else "n") + ("n" if is_transposed(problem.b) else "t")


def is_transposed(operand: Matrices) -> bool:
    if not (operand.is_row_major or operand.transposed.is_row_major):
        raise UnsupportedError(f"{operand.name} has no contiguous axis, so no tuned kernel takes it")
    return not operand.is_row_major


def matrices(
    dtype: DType, batch: int, rows: int, cols: int, transposed: bool = False, pad_to: int = 1
) -> Layout:
    if transposed:
        return matrices(dtype, batch, cols, rows, pad_to=pad_to).permuted((0, 2, 1))
    return Layout.dense(dtype, (batch, rows, round_up(cols, pad_to)))._replace(shape=(batch, rows, cols))


def pitch_unit(dtype: DType, padded: Padded, whose: Padded) -> int:
    """The `pad_to` of a row's operands, or of its result."""
    return WIDEST_ALIGNMENT // dtype.size if padded in (whose, "all") else 1


def multiply(a: Any, b: Any, precision: str = "strict") -> Expected:
    """Sums of small integers are exact. Otherwise partial sums may be truncated, and tf32 inputs too."""
    import numpy as np

    k, sum_bits = a.shape[-1], 10 if precision == "fp16" else 23
    largest = [max(x.max(initial=0), -x.min(initial=0)) for x in (a, b)]
    small_integers = max(largest) < 256 and all((x == np.rint(x)).all() for x in (a, b))
    if small_integers and k * math.prod(largest) <= 2 << sum_bits:
        # float32 is as exact here, and twice as fast.
        return Expected((a.astype("float32") @ b.astype("float32")).astype("float64"), 0.0)
    magnitude = np.abs(a) @ np.abs(b)
    if small_integers and magnitude.max(initial=0) <= 2 << sum_bits:
        return Expected(a @ b, 0.0)
    # Signs are random, so partial sums stay near the root of the sum of squares.
    typical = np.minimum(magnitude, np.abs(a @ b) + 6 * np.sqrt(a**2 @ b**2))
    rounding = typical * 2.0**-sum_bits * (4 + (np.sqrt(k) / 4 if precision == "fp16" else k / 8))
    return Expected(a @ b, rounding + (typical * 2.0**-8 if precision == "tf32" else 0))


def finish(product: Expected, bias: Any, activation: str | None) -> Expected:
    import numpy as np

    x, tolerance = product
    if bias is not None:
        x = x + bias
        tolerance = tolerance + np.abs(x) * 2.0**-24 * (bias != bias.round())
    if activation is None:
        return Expected(x, tolerance)
    if activation == "relu":
        return Expected(np.maximum(x, 0), tolerance)
    if activation == "gelu":
        gate = (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2
    elif activation == "gelu_tanh":
        gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    else:
        gate = (1 + np.tanh(x / 2)) / 2
    # No activation is steeper than 1.13, and a gate is good to a few float32 roundings.
    return Expected(x * gate, 1.13 * tolerance + np.abs(x) * 2.0**-21)
