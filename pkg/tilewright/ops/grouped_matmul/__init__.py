"""tw.grouped_matmul."""

from __future__ import annotations

import math

from tilewright.config import Config
from tilewright.core.arguments import Address
from tilewright.core.checks import MAX_EXTENT, require_dtype, require_shape
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import as_matrices
from tilewright.core.quantized import PackedWeight, Quantized
from tilewright.dtypes import FLOAT_DTYPES, HALF_DTYPES, INT32, INT64, as_dtype
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.fp8.lowering import multiplies_in_fp8
from tilewright.ops.grouped_matmul.fp8 import Fp8GroupedProblem
from tilewright.ops.grouped_matmul.problem import MAX_EXPERTS, GroupedProblem, Groups
from tilewright.runtime.op import Op

ID_DTYPES = (INT32, as_dtype("uint32"), INT64)


def grouped_matmul(
    x: ArrayLike,
    weights: ArrayLike | PackedWeight,
    expert_ids: ArrayLike | None = None,
    *,
    offsets: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    precision: str = "strict",
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Multiplies each row by its own expert: row `i` is `x[i] @ weights[e].T + bias[e]`.

    Pass either `expert_ids` or `offsets` to say which expert `e` takes each row. A row without an expert
    gives zeros. The host reads neither, so one CUDA graph can be replayed with other ids.

    Args:
        x: `[M, K]`, in float16 or bfloat16. With ids of `[M, top_k]`, it may also be `[M, top_k, K]`.
        weights: `[E, N, K]`, in the same dtype or a `tw.QuantizedWeight`, with E up to 1024.
        expert_ids: `[M]` or `[M, top_k]`, in int32, uint32 or int64, in any order. An id outside `[0, E)`
            names no expert.
        offsets: For rows that are already sorted by expert: int32 `[E]`, where each expert's rows end.
        bias: `[E, N]`, in float16, bfloat16 or float32.
        precision: "strict"; or, for fp8 `tw.QuantizedWeight`s, "fp8", which first quantises `x` as
            `quantize_fp8` does, and multiplies in fp8.
        out: An array of the result's shape and dtype to write to. It must overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[M, N]`, or `[M, top_k, N]`, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The operands do not match, or both or neither of `expert_ids` and `offsets` are given.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> x, weights = tw.zeros((3, 64), "bfloat16"), tw.zeros((8, 32, 64), "bfloat16")
        >>> expert_ids = tw.asarray([[0, 5], [5, 2], [7, 0]], "int32")
        >>> tw.grouped_matmul(x, weights, expert_ids).shape
        (3, 2, 32)
    """
    return GROUPED_MATMUL.run((x, weights, expert_ids, offsets, bias), (precision, config), out, stream)


def _results(x: Operand, weights: Operand, expert_ids: Operand | None) -> list[Result]:
    rows = expert_ids.layout.shape if expert_ids else x.layout.shape[:1]
    return [Result(x.layout.dtype, (*rows, weights.layout.shape[1]))]


def _lower(
    x: Operand,
    weights: Operand,
    expert_ids: Operand | None,
    offsets: Operand | None,
    bias: Operand | None,
    out: Output,
    *,
    precision: str,
    config: Config,
) -> list[GroupedProblem]:
    check_weights(weights, x, "[E, N, K]")
    in_fp8 = multiplies_in_fp8(precision, weights)
    experts, n, k = weights.layout.shape
    if expert_ids and not offsets:
        check_ids(expert_ids)
        slot_shape = expert_ids.layout.shape
        if len(slot_shape) not in (1, 2):
            raise ShapeError(f"expert_ids is {slot_shape}; it must be [M] or [M, top_k]")
        require_shape(x, "to match expert_ids and weights", (slot_shape[0], k), (*slot_shape, k))
    elif offsets and not expert_ids:
        require_shape(offsets, "one end for each expert", (experts,))
        require_dtype(offsets, (INT32,))
        slot_shape = x.layout.shape[:1] or (1,)
        require_shape(x, "to match weights", (*slot_shape, k))
    else:
        raise ShapeError(f"pass either expert_ids or offsets, not {'both' if offsets else 'neither'}")
    check_bias(bias, experts, n)
    (result,) = out.results
    if result.layout.size == 0:
        return []

    if offsets:
        groups = Groups(experts, Address(offsets.slot), offsets.layout.strides[0])
    elif expert_ids:
        groups = Groups.of(as_matrices(expert_ids), experts, out.scratch())
    problem = GroupedProblem(
        x=as_matrices(x),
        weights=as_matrices(weights, batch_axis=0),
        out=as_matrices(result),
        tokens=slot_shape[0],
        top_k=math.prod(slot_shape[1:]),
        experts=experts,
        groups=groups,
        gathers=not offsets,
        scatters=not offsets,
        bias=bias and as_matrices(bias),
        batch_invariant=config.batch_invariant,
    )
    return [Fp8GroupedProblem.of(problem, weights, out.scratch()) if in_fp8 else problem]


def check_weights(weights: Operand, x: Operand, axes: str) -> None:
    name, shape, dtype = weights.name, weights.layout.shape, weights.layout.dtype
    if len(shape) != 3:
        raise ShapeError(f"{name} is {shape}; it must be {axes}")
    if shape[0] > MAX_EXPERTS or max(shape) > MAX_EXTENT:
        raise UnsupportedError(
            f"{name} is {shape}; the limits are {MAX_EXPERTS} experts, and {MAX_EXTENT} rows or columns"
        )
    if dtype is not x.layout.dtype and not isinstance(dtype, Quantized):
        raise ShapeError(f"x is {x.layout.dtype} and {name} is {dtype}; convert one to match")
    require_dtype(x, HALF_DTYPES)


def check_bias(bias: Operand | None, experts: int, n: int) -> None:
    if bias:
        require_shape(bias, "one row for each expert", (experts, n))
        require_dtype(bias, FLOAT_DTYPES)


def check_ids(ids: Operand) -> None:
    require_dtype(ids, ID_DTYPES)
    if ids.layout.size > MAX_EXTENT:
        raise UnsupportedError(f"{ids.name} has {ids.layout.size} elements; the limit is {MAX_EXTENT}")


GROUPED_MATMUL = Op(grouped_matmul, _lower, _results, quantizable=("weights",))
