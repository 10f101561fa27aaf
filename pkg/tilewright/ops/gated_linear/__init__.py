"""tw.gated_linear."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright.config import Config
from tilewright.core.checks import check_choice
from tilewright.core.hints import Activation, AnyArray, ArrayLike, StreamLike
from tilewright.core.kernel import Workspace
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Matrices, as_matrices
from tilewright.core.quantized import PackedWeight
from tilewright.core.tile import tma_refusals
from tilewright.dtypes import FLOAT_DTYPES
from tilewright.errors import ShapeError
from tilewright.gemm.fp8.lowering import lower_linear, multiplies_in_fp8
from tilewright.gemm.loaders import vector_refusals
from tilewright.gemm.problem import (
    ACTIVATIONS,
    MatmulProblem,
    check_operands,
    check_weight,
    float32_like,
    lower_product,
    precision_for,
    transposed,
)
from tilewright.ops.gated_linear.problem import GatedProblem
from tilewright.runtime.op import Op


def gated_linear(
    x: ArrayLike,
    gate: ArrayLike | PackedWeight,
    up: ArrayLike | PackedWeight,
    *,
    activation: Activation | str | None = "silu",
    precision: str = "strict",
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes `activation(x @ gate.T) * (x @ up.T)`: the first half of a SwiGLU or GeGLU layer.

    Every step is float32, and only the result is rounded. `gate` and `up` may be any two arrays or views,
    such as `w[:n]` and `w[n:]`, or `w[::2]` and `w[1::2]`. For 16-bit operands whose rows are contiguous and
    start and end on 16 bytes, it is one kernel, which writes only the result. Others take two matmuls.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32.
        gate: `[N, K]`, in the same dtype; or a `tw.QuantizedWeight`, with a 16-bit `x`.
        up: `[N, K]`, likewise. Quantised weights take one kernel if both are packed alike.
        activation: "silu", "gelu" (with erf), "gelu_tanh", "relu" or None.
        precision: "strict"; or, for fp8 `tw.QuantizedWeight`s, "fp8", which quantises `x` once as
            `quantize_fp8` does, and takes two fp8 matmuls.
        out: An array of the result's shape and dtype to write to. It must overlap no operand.
        config: Limits on which kernel may take the call. A tile's columns count both weights' rows.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[..., N]`, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> x, gate_up = tw.zeros((16, 64), "bfloat16"), tw.zeros((256, 64), "bfloat16")
        >>> tw.gated_linear(x, gate_up[:128], gate_up[128:]).shape
        (16, 128)
    """
    return GATED_LINEAR.run((x, gate, up), (activation, precision, config), out, stream)


def _results(x: Operand, gate: Operand) -> list[Result]:
    return [Result(x.layout.dtype, (*x.layout.shape[:-1], *gate.layout.shape[:1]))]


def _lower(
    x: Operand, gate: Operand, up: Operand, out: Output, *, activation: Any, precision: Any, config: Config
) -> list[MatmulProblem]:
    check_choice("activation", activation, ACTIVATIONS)
    for weight in (gate, up):
        check_weight(x, weight)
        check_operands(x, transposed(weight), FLOAT_DTYPES)
    if gate.layout.shape != up.layout.shape:
        raise ShapeError(f"gate is {gate.layout.shape} and up is {up.layout.shape}; they must be equal")
    if multiplies_in_fp8(precision, gate, up):
        return [*lower_linear(x, [up, gate], None, None, out, activation, config.batch_invariant)]

    precision = precision_for(x, "strict", config)
    problems: list[MatmulProblem] = []
    for gates in lower_product(x, transposed(gate), None, out, activation, precision, config.batch_invariant):
        ups = as_matrices(up)
        if _fuses(gates, ups):
            problems.append(GatedProblem.of(gates, ups))
        else:
            problems += _as_two_matmuls(gates, ups, out.scratch())
    return problems


def _fuses(gates: MatmulProblem, up: Matrices) -> bool:
    """Whether both TMA and cp.async can read the operands, so that every GPU has a kernel for them."""
    operands = (gates.a,) if gates.quantized else (gates.a, gates.b, up)
    if gates.a.dtype.size != 2 or gates.precision != "strict" or gates.b.dtype is not up.dtype:
        return False
    return not any(vector_refusals(*operands)) and not any(map(tma_refusals, operands))


def _as_two_matmuls(gates: MatmulProblem, up: Matrices, scratch: Workspace) -> list[MatmulProblem]:
    """The first leaves the up values unrounded, and the second's epilogue multiplies by them."""
    ups = float32_like(gates.c, gates.batches, scratch)
    return [replace(gates, b=up, c=ups, activation=None), replace(gates, residual=ups, multiplies=True)]


GATED_LINEAR = Op(gated_linear, _lower, _results, quantizable=("gate", "up"))
