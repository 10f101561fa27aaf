"""precision="fp8": from 16-bit activations and packed fp8 weights to the operands of the fp8 kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.core.checks import MAX_EXTENT, check_choice
from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.lowering import Operand, Output
from tilewright.core.matrices import Matrices, as_matrices, leading_axes
from tilewright.core.quantized import BLOCKS, WHOLE_ROW, Quantized
from tilewright.core.tile import ceil_div, round_up
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32
from tilewright.errors import UnsupportedError
from tilewright.gemm.fp8 import SCALE_BLOCK, ScaledMatmulProblem, quantize_into
from tilewright.gemm.problem import check_bias, check_residual, float32_like


def multiplies_in_fp8(precision: Any, *weights: Operand) -> bool:
    """Checks `precision`, and that these weights suit it. Empty ones leave nothing to round."""
    check_choice("precision", precision, ("strict", "fp8"))
    if precision == "strict":
        return False
    for name, _, layout in weights:
        dtype = layout.dtype
        if not isinstance(dtype, Quantized) or dtype.format != "fp8":
            kind = f"quantised as {dtype.format}" if isinstance(dtype, Quantized) else dtype
            raise UnsupportedError(
                f"precision is 'fp8' and {name} is {kind}; it must be a tw.QuantizedWeight in the format fp8"
            )
        if dtype.group_size != WHOLE_ROW and BLOCKS not in dtype.flags:
            raise UnsupportedError(
                f"precision is 'fp8', whose kernels take one scale for each row or each block of 128x128, "
                f"counted from the first row; the scales of {name} may differ within such a block: "
                "use precision='strict'"
            )
    return all(one.layout.size for one in weights)


class Fp8Weights(NamedTuple):
    """Views of a packed weight. Any experts are their inner batch axis."""

    codes: Matrices  # [n, k], with the zeros that end each row on 16 bytes
    scales: Matrices  # [n, 1], or if `blockwise` [n, k / 128]
    blockwise: bool

    @classmethod
    def of(cls, weight: Operand) -> Fp8Weights:
        packed = as_matrices(weight, batch_axis=0)
        dtype = packed.dtype
        assert isinstance(dtype, Quantized)
        blockwise = dtype.group_size != WHOLE_ROW
        codes = packed._replace(dtype=FLOAT8_E4M3, cols=round_up(packed.cols, WIDEST_ALIGNMENT), col_stride=1)
        scales = packed._replace(
            address=packed.address.plus(dtype.scales_offset),
            dtype=FLOAT32,
            cols=dtype.panels if blockwise else 1,
            row_stride=1,
            col_stride=dtype.scale_panel_bytes // FLOAT32.size * blockwise,
            batch_strides=(packed.batch_strides[0] // FLOAT32.size, 0),
        )
        return cls(codes, scales, blockwise)

    @property
    def scale_b(self) -> Matrices:
        """As a ScaledMatmulProblem has it: a block's first row speaks for the others."""
        if not self.blockwise:
            return self.scales
        return self.scales._replace(rows=ceil_div(self.scales.rows, SCALE_BLOCK), row_stride=SCALE_BLOCK)


def lower_linear(
    x: Operand,
    weights: Sequence[Operand],
    bias: Operand | None,
    residual: Operand | None,
    out: Output,
    activation: str | None,
    batch_invariant: bool,
) -> list[ScaledMatmulProblem]:
    """With one weight, tw.linear. With two, the first one's unrounded product multiplies the second's."""
    (c,) = out.results
    n, k = weights[0].layout.shape
    if bias:
        check_bias(bias, (n,))
    if residual:
        check_residual(residual, c)
    if c.layout.size == 0:
        return []
    # The kernels find a scale by its row alone, so the launcher walks any axis that is not more rows.
    (rows, *added, result), batches = leading_axes((x, *filter(None, [residual]), c), out, count=1)
    if any(size > MAX_EXTENT for size in (rows.rows, n, k)):
        raise UnsupportedError(f"m, n and k are {rows.rows}, {n} and {k}; the limit is {MAX_EXTENT}")

    problems: list[ScaledMatmulProblem] = []
    for weight in map(Fp8Weights.of, weights):
        is_done = bool(problems) and problems[0].blockwise == weight.blockwise
        if not is_done:
            quantizing = quantize_into(out.scratch(), rows, weight.blockwise)
        problems.append(
            ScaledMatmulProblem(
                a=quantizing.codes,
                b=weight.codes,
                c=result,
                bias=bias and as_matrices(bias).transposed._replace(rows=rows.rows),
                batches=batches,
                activation=activation,
                precision="strict",
                batch_invariant=batch_invariant,
                residual=added[0] if added else None,
                scale_a=quantizing.scale,
                scale_b=weight.scale_b,
                blockwise=weight.blockwise,
                quantizing=None if is_done else quantizing,
                row_op="gated_linear" if weights[1:] else "matmul",
            )
        )
    if not problems[1:]:
        return problems
    ups = float32_like(result, batches, out.scratch())
    return [replace(problems[0], c=ups, activation=None), replace(problems[1], residual=ups, multiplies=True)]
