"""The host's half of output.cuh: where a matmul's result goes, and what happens to it on the way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.core.arguments import Address, Arguments, Int64
from tilewright.dtypes import FLOAT_DTYPES
from tilewright.gemm.problem import ACTIVATIONS, MatmulProblem


@dataclass(frozen=True)
class OutputArguments(Arguments):
    m: int
    n: int
    out: Address
    out_type: int
    out_row_bytes: Int64
    out_col_bytes: Int64
    out_inner_bytes: Int64
    out_outer_bytes: Int64
    bias: Address | None
    bias_type: int
    bias_byte_stride: Int64
    activation: int


def output_arguments(problem: MatmulProblem) -> dict[str, Any]:
    c, bias = problem.c, problem.bias
    return {
        "m": c.rows,
        "n": c.cols,
        "out": c.address,
        "out_type": FLOAT_DTYPES.index(c.dtype),
        "out_row_bytes": c.row_stride * c.dtype.size,
        "out_col_bytes": c.col_stride * c.dtype.size,
        "out_inner_bytes": c.batch_strides[0] * c.dtype.size,
        "out_outer_bytes": c.batch_strides[1] * c.dtype.size,
        "bias": bias.address if bias else None,
        "bias_type": FLOAT_DTYPES.index(bias.dtype) if bias else 0,
        "bias_byte_stride": bias.col_stride * bias.dtype.size if bias else 0,
        "activation": ACTIVATIONS.index(problem.activation),
    }
