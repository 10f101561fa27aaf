"""tw.matmul and tw.linear."""

from __future__ import annotations

from typing import Any

from tilewright.config import Config
from tilewright.core.checks import check_choice
from tilewright.core.hints import Activation, AnyArray, ArrayLike, DTypeLike, Precision, StreamLike
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.quantized import PackedWeight
from tilewright.dtypes import FLOAT_DTYPES
from tilewright.gemm.fp8.lowering import lower_linear, multiplies_in_fp8
from tilewright.gemm.problem import (
    ACTIVATIONS,
    MatmulProblem,
    check_operands,
    check_weight,
    lower_product,
    precision_for,
    product_results,
    transposed,
)
from tilewright.runtime.op import Op

PRECISIONS = ("strict", "tf32")


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: Activation | str | None = None,
    out_dtype: DTypeLike = None,
    precision: Precision | str = "strict",
    residual: ArrayLike | None = None,
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes `activation(a @ b + bias) + residual`, with the shapes of `torch.matmul`.

    Every step is float32, and only the result is rounded. Any strides work. The fast kernels need, in each
    operand, one axis with a stride of 1 and rows aligned to 16 bytes; other operands are copied first.

    Args:
        a: `[..., M, K]` or `[K]`, in float16, bfloat16 or float32.
        b: `[..., K, N]` or `[K]`, in the same dtype. The leading axes of `a` and `b` broadcast.
        bias: `[N]`, in any of the three dtypes.
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu" or None.
        out_dtype: float16, bfloat16 or float32; by default the operands' dtype.
        precision: For float32 operands only. "strict" never rounds an input. "tf32" uses tensor cores,
            which keep 10 bits of each input's fraction.
        residual: An array of the result's shape, in any of the three dtypes.
        out: An array of the result's shape and dtype to write to. It may be `residual` itself, but must
            otherwise overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[..., M, N]`, in `out` or else in a new array of the operands' kind. A vector brings no M or N.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> a, b = tw.zeros((8, 16, 64), "bfloat16"), tw.zeros((64, 32), "bfloat16")
        >>> tw.matmul(a, b, out_dtype="float32").shape
        (8, 16, 32)
    """
    return MATMUL.run((a, b, bias, residual), (activation, out_dtype, precision, config), out, stream)


def linear(
    x: ArrayLike,
    weight: ArrayLike | PackedWeight,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | str | None = None,
    out_dtype: DTypeLike = None,
    precision: Precision | str = "strict",
    residual: ArrayLike | None = None,
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes `activation(x @ weight.T + bias) + residual` in one kernel.

    Every step is float32, and only the result is rounded. Any strides work. The fast kernels need, in each
    operand, one axis with a stride of 1 and rows aligned to 16 bytes; other operands are copied first.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32.
        weight: `[N, K]`, in the same dtype; or a `tw.QuantizedWeight`, with a 16-bit `x`.
        bias: `[N]`, in any of the three dtypes.
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu" or None.
        out_dtype: float16, bfloat16 or float32; by default the operands' dtype.
        precision: "strict" never rounds an input. For float32 operands, "tf32" uses tensor cores, which keep
            10 bits of each input's fraction. For an fp8 `tw.QuantizedWeight`, "fp8" first quantises `x` as
            `quantize_fp8` does, in a launch of its own.
        residual: An array of the result's shape, in any of the three dtypes.
        out: An array of the result's shape and dtype to write to. It may be `residual` itself, but must
            otherwise overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[..., N]`, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> x, weight = tw.zeros((16, 64), "bfloat16"), tw.zeros((32, 64), "bfloat16")
        >>> tw.linear(x, weight, activation="gelu").shape
        (16, 32)
    """
    return LINEAR.run((x, weight, bias, residual), (activation, out_dtype, precision, config), out, stream)


def _lower_matmul(
    a: Operand,
    b: Operand,
    bias: Operand | None,
    residual: Operand | None,
    out: Output,
    *,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    config: Config,
) -> list[MatmulProblem]:
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("precision", precision, PRECISIONS)
    check_operands(a, b, FLOAT_DTYPES)
    precision = precision_for(a, precision, config)
    return lower_product(a, b, bias, out, activation, precision, config.batch_invariant, residual)


def _linear_results(x: Operand, weight: Operand, out_dtype: DTypeLike) -> list[Result]:
    return product_results(x, transposed(weight), out_dtype)


def _lower_linear(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    residual: Operand | None,
    out: Output,
    *,
    activation: Any,
    out_dtype: Any,
    precision: Any,
    config: Config,
) -> list[MatmulProblem]:
    check_weight(x, weight)
    check_choice("precision", precision, (*PRECISIONS, "fp8"))
    if precision == "fp8":
        check_choice("activation", activation, ACTIVATIONS)
        check_operands(x, transposed(weight), FLOAT_DTYPES)
        if multiplies_in_fp8(precision, weight):
            return [*lower_linear(x, [weight], bias, residual, out, activation, config.batch_invariant)]
        precision = "strict"
    return _lower_matmul(
        x,
        transposed(weight),
        bias,
        residual,
        out,
        activation=activation,
        out_dtype=out_dtype,
        precision=precision,
        config=config,
    )


MATMUL = Op(matmul, _lower_matmul, product_results, replaces=("residual",))
LINEAR = Op(linear, _lower_linear, _linear_results, replaces=("residual",), quantizable=("weight",))
