"""tw.moe: two grouped matmuls that share one routing."""

from __future__ import annotations

import functools
from dataclasses import replace

from tilewright.config import Config
from tilewright.core.checks import MAX_EXTENT, require_dtype, require_shape
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.kernel import Workspace
from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Matrices, as_matrices
from tilewright.core.quantized import BLOCKS, MAYBE_HALVES, PackedWeight, Quantized
from tilewright.dtypes import FLOAT_DTYPES, DType
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.fp8 import SCALE_BLOCK
from tilewright.gemm.fp8.lowering import Fp8Weights, multiplies_in_fp8
from tilewright.gemm.problem import check_residual
from tilewright.ops.grouped_matmul import check_bias, check_ids, check_weights
from tilewright.ops.grouped_matmul.fp8 import HALF_ROWS, Fp8GroupedProblem
from tilewright.ops.grouped_matmul.glu import Glu
from tilewright.ops.grouped_matmul.problem import VECTOR, GroupedProblem, Groups
from tilewright.runtime.op import Op


def moe(
    x: ArrayLike,
    gate_up: ArrayLike | PackedWeight,
    down: ArrayLike | PackedWeight,
    expert_ids: ArrayLike,
    routing_weights: ArrayLike,
    *,
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    residual: ArrayLike | None = None,
    precision: str = "strict",
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes a whole mixture-of-experts layer with gated experts, such as SwiGLU.

    Row `i` of the result is the sum over `j`, with `e = expert_ids[i, j]`, of
    `routing_weights[i, j] * (down[e] @ (activation(g) * u) + down_bias[e])`. Here `g` and `u` are the two
    parts of `gate_up[e] @ x[i] + gate_up_bias[e]`. The activations and each expert's output are rounded to
    the dtype of `x`, the latter after any routing weight that shrinks it. The sum is float32, and the
    residual is added to it last.

    Args:
        x: `[M, K]`, in float16 or bfloat16.
        gate_up: `[E, 2I, K]`, in the same dtype, with the gate's rows first by default. E is at most 1024.
        down: `[E, K, I]`, in the same dtype. Each of the two may be a `tw.QuantizedWeight`.
        expert_ids: `[M, top_k]`, in int32, uint32 or int64. An id outside `[0, E)` adds nothing.
        routing_weights: `[M, top_k]`, in float16, bfloat16 or float32. They are used as they are.
        gate_up_bias: `[E, 2I]`, in float16, bfloat16 or float32, in the order of the rows of `gate_up`.
        down_bias: `[E, K]`, in any of those three.
        activation: "silu", "gelu_tanh", or gpt-oss's "swiglu_oai": `g * sigmoid(1.702 * g) * (u + 1)`.
        limit: Before the activation, clamps `g` to at most this, and `u` to between `-limit` and `limit`.
        interleaved: Whether the gate's rows are 0, 2, 4 and so on, as in gpt-oss.
        residual: `[M, K]`, in float16, bfloat16 or float32.
        precision: "strict"; or, for fp8 `tw.QuantizedWeight`s, "fp8", which quantises `x` and the activations
            as `quantize_fp8` does, and multiplies in fp8.
        out: An array of the result's shape and dtype to write to. It may be `residual` itself, and must
            otherwise overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[M, K]`, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> x = tw.zeros((2, 64), "bfloat16")
        >>> gate_up, down = tw.zeros((8, 256, 64), "bfloat16"), tw.zeros((8, 64, 128), "bfloat16")
        >>> expert_ids = tw.asarray([[0, 5], [5, 2]], "int32")
        >>> routing_weights = tw.asarray([[0.7, 0.3], [0.5, 0.5]], "float32")
        >>> tw.moe(x, gate_up, down, expert_ids, routing_weights).shape
        (2, 64)
    """
    operands = x, gate_up, down, expert_ids, routing_weights, residual, gate_up_bias, down_bias
    return MOE.run(operands, (activation, limit, interleaved, precision, config), out, stream)


def _results(x: Operand) -> list[Result]:
    return [Result(x.layout.dtype, x.layout.shape)]


def _lower(
    x: Operand,
    gate_up: Operand,
    down: Operand,
    expert_ids: Operand,
    routing_weights: Operand,
    residual: Operand | None,
    gate_up_bias: Operand | None,
    down_bias: Operand | None,
    out: Output,
    *,
    activation: str,
    limit: float | None,
    interleaved: bool,
    precision: str,
    config: Config,
) -> list[GroupedProblem]:
    _check(x, gate_up, down, expert_ids, routing_weights)
    glu = Glu.checked(activation, limit, interleaved)
    (tokens, top_k), (experts, k, inner) = expert_ids.layout.shape, down.layout.shape
    if MAYBE_HALVES in getattr(gate_up.layout.dtype, "flags", ()) and not interleaved:
        raise UnsupportedError(
            f"I is {inner}, no multiple of 128, and the shape of gate_up's scales does not show whether up's "
            "blocks count from its own first row: give from_fp8 the scales of each row, [E, 2I, K/128]"
        )
    if precision == "fp8" and not interleaved:
        _check_fp8_halves(gate_up)
    in_fp8 = multiplies_in_fp8(precision, gate_up, down)
    check_bias(gate_up_bias, experts, 2 * inner)
    check_bias(down_bias, experts, k)
    (result,) = out.results
    if residual:
        check_residual(residual, result)
    if result.layout.size == 0:
        return []

    scratch = out.scratch()
    groups = Groups.of(as_matrices(expert_ids), experts, scratch, as_matrices(routing_weights))
    hidden, products = (_reserve_rows(scratch, x.layout.dtype, tokens * top_k, cols) for cols in (inner, k))
    if groups.few_ids:
        # Nothing records their positions, so the weighted sum must find these rows by slot.
        pitch = products.row_stride
        products = products._replace(rows=tokens, row_stride=top_k * pitch, batch_strides=(pitch, 0))
    problem = functools.partial(
        GroupedProblem,
        tokens=tokens,
        top_k=top_k,
        experts=experts,
        groups=groups,
        batch_invariant=config.batch_invariant,
    )
    gate_ups, downs = (as_matrices(weights, batch_axis=0) for weights in (gate_up, down))
    first = problem(
        as_matrices(x),
        gate_ups,
        hidden,
        gathers=True,
        glu=glu,
        bias=gate_up_bias and as_matrices(gate_up_bias),
        next_weights=None if isinstance(downs.dtype, Quantized) else downs,
    )
    second = problem(
        hidden,
        downs,
        products,
        scatters=groups.few_ids,
        bias=down_bias and as_matrices(down_bias),
        mixture=as_matrices(result),
        residual=residual and as_matrices(residual),
    )
    if not in_fp8:
        return [first, second]
    first = replace(first, next_weights=Fp8Weights.of(down).codes)
    return [Fp8GroupedProblem.of(first, gate_up, scratch), Fp8GroupedProblem.of(second, down, scratch)]


def _check_fp8_halves(gate_up: Operand) -> None:
    """Half a tile of the fp8 kernels has one scale, so it must lie within one block."""
    dtype, inner = gate_up.layout.dtype, gate_up.layout.shape[1] // 2
    if not (isinstance(dtype, Quantized) and dtype.format == "fp8" and dtype.group_size):
        return
    if inner % (HALF_ROWS if BLOCKS in dtype.flags else SCALE_BLOCK):
        raise UnsupportedError(
            f"I is {inner}; with precision='fp8' and block scales it must be a multiple of {SCALE_BLOCK}, or "
            f"of {HALF_ROWS} if the blocks of gate_up all count from its first row: use precision='strict'"
        )


def _check(x: Operand, gate_up: Operand, down: Operand, ids: Operand, routing_weights: Operand) -> None:
    check_weights(gate_up, x, "[E, 2I, K]")
    check_weights(down, x, "[E, K, I]")
    experts, both, k = gate_up.layout.shape
    if both % 2:
        raise ShapeError(f"gate_up is {gate_up.layout.shape}; it must be [E, 2I, K], and {both} is odd")
    require_shape(down, "to match gate_up", (experts, k, both // 2))
    check_ids(ids)
    if len(ids.layout.shape) != 2:
        raise ShapeError(f"expert_ids is {ids.layout.shape}; it must be [M, top_k]")
    require_shape(x, "to match expert_ids and gate_up", (ids.layout.shape[0], k))
    require_shape(routing_weights, "like expert_ids", ids.layout.shape)
    require_dtype(routing_weights, FLOAT_DTYPES)
    # The sum numbers its vectors in 31 bits.
    if ids.layout.shape[0] * -(-k // VECTOR) > MAX_EXTENT:
        raise UnsupportedError(f"x is {x.layout.shape}; the limit is {MAX_EXTENT * VECTOR} elements")


def _reserve_rows(scratch: Workspace, dtype: DType, rows: int, cols: int) -> Matrices:
    """In the order of their experts, and padded to whole vectors."""
    pitch = -(-cols // VECTOR) * VECTOR
    address = scratch.reserve(rows * pitch * dtype.size)
    return Matrices("workspace", address, WIDEST_ALIGNMENT, dtype, rows, cols, pitch, 1)


MOE = Op(moe, _lower, _results, replaces=("residual",), quantizable=("gate_up", "down"))
