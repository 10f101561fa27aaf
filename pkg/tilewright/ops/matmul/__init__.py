"""tw.matmul and tw.linear."""

from __future__ import annotations

from typing import Any

from tilewright.config import Config
from tilewright.core.checks import check_choice
from tilewright.core.lowering import Lowering, Operand, Output
from tilewright.dtypes import FLOAT16, FLOAT32, FLOAT_DTYPES, as_dtype
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.problem import (
    ACTIVATIONS,
    check_operands,
    lower_product,
)
from tilewright.runtime.op import Op

PRECISIONS = ("strict", "tf32")


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    out_dtype: object = None,
    precision: str = "strict",
    out: Any = None,
    config: Config | None = None,
    stream: Any = None,
) -> Any:
    """activation(a @ b + bias), with torch.matmul's shapes, accumulated in float32."""
    return MATMUL.run((a, b, bias), (activation, out_dtype, precision, config), out, stream)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    out_dtype: object = None,
    precision: str = "strict",
    out: Any = None,
    config: Config | None = None,
    stream: Any = None,
) -> Any:
    """activation(x @ weight.T + bias), for x [..., K], weight [N, K] and bias [N]."""
    return LINEAR.run((x, weight, bias), (activation, out_dtype, precision, config), out, stream)


def _lower_matmul(
    a: Operand,
    b: Operand,
    bias: Operand | None,
    out: Output,
    *,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    config: Config,
) -> Lowering:
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("precision", precision, PRECISIONS)
    check_operands(a, b, FLOAT_DTYPES)
    if config.fp16_accumulate:
        if a.layout.dtype is not FLOAT16:
            raise UnsupportedError(f"{a.name} is {a.layout.dtype}; fp16_accumulate=True needs float16")
        precision = "fp16"
    elif a.layout.dtype is not FLOAT32:
        precision = "strict"
    result_dtype = a.layout.dtype if out_dtype is None else as_dtype(out_dtype)
    return lower_product(a, b, bias, out, result_dtype, activation, precision)


def _lower_linear(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    out: Output,
    *,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    config: Config,
) -> Lowering:
    if len(weight.layout.shape) != 2 or weight.layout.shape[1:] != x.layout.shape[-1:]:
        raise ShapeError(
            f"x is {x.layout.shape} and weight is {weight.layout.shape}; they must be [..., K] and [N, K]"
        )
    transposed = weight._replace(layout=weight.layout.permuted((1, 0)))
    return _lower_matmul(
        x,
        transposed,
        bias,
        out,
        activation=activation,
        out_dtype=out_dtype,
        precision=precision,
        config=config,
    )


MATMUL = Op(matmul, _lower_matmul)
LINEAR = Op(linear, _lower_linear)
