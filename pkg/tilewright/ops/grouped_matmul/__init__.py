"""tw.grouped_matmul."""

from __future__ import annotations

import math
from typing import Any

from tilewright.config import Config
from tilewright.core.arguments import Address
from tilewright.core.checks import MAX_EXTENT, require_dtype, require_shape
from tilewright.core.lowering import Lowering, Operand, Output
from tilewright.core.matrices import as_matrices
from tilewright.dtypes import FLOAT_DTYPES, HALF_DTYPES, INT32, as_dtype
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.grouped_matmul.problem import MAX_EXPERTS, GroupedProblem, Groups
from tilewright.runtime.op import Op

ID_DTYPES = (INT32, as_dtype("uint32"), as_dtype("int64"))


def grouped_matmul(
    x: Any,
    weights: Any,
    expert_ids: Any = None,
    *,
    offsets: Any = None,
    bias: Any = None,
    out: Any = None,
    config: Config | None = None,
    stream: Any = None,
) -> Any:
    """Row i is x[i] @ weights[e].T + bias[e] with e = expert_ids[i], or zeros if there is no such expert.

    weights is [E, N, K] and bias [E, N]. Ids of [M] take x of [M, K]; ids of [M, top_k] take x of [M, K] or
    [M, top_k, K], and give [M, top_k, N]. For rows that are sorted already, pass instead `offsets`: int32
    [E], where each expert's rows end.
    """
    return GROUPED_MATMUL.run((x, weights, expert_ids, offsets, bias), (config,), out, stream)


def _lower(
    x: Operand,
    weights: Operand,
    expert_ids: Operand | None,
    offsets: Operand | None,
    bias: Operand | None,
    out: Output,
) -> Lowering:
    check_weights(weights, x, "[E, N, K]")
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
    if bias:
        require_shape(bias, "one row for each expert", (experts, n))
        require_dtype(bias, FLOAT_DTYPES)
    result = out.holding(x.layout.dtype, (*slot_shape, n))
    if result.layout.size == 0:
        return Lowering(result.layout, [])

    scratch = out.scratch()
    if offsets:
        groups = Groups(experts, Address(offsets.slot), offsets.layout.strides[0])
    else:
        groups = Groups.reserve(scratch, math.prod(slot_shape), experts)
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
        ids=expert_ids and as_matrices(expert_ids),
    )
    return Lowering(result.layout, [problem], scratch_bytes=scratch.nbytes)


def check_weights(weights: Operand, x: Operand, axes: str) -> None:
    name, shape, dtype = weights.name, weights.layout.shape, weights.layout.dtype
    if len(shape) != 3:
        raise ShapeError(f"{name} is {shape}; it must be {axes}")
    if shape[0] > MAX_EXPERTS or max(shape) > MAX_EXTENT:
        raise UnsupportedError(
            f"{name} is {shape}; the limits are {MAX_EXPERTS} experts, and {MAX_EXTENT} rows or columns"
        )
    if dtype is not x.layout.dtype:
        raise ShapeError(f"x is {x.layout.dtype} and {name} is {dtype}; convert one to match")
    require_dtype(x, HALF_DTYPES)


def check_ids(ids: Operand) -> None:
    require_dtype(ids, ID_DTYPES)
    if ids.layout.size > MAX_EXTENT:
        raise UnsupportedError(f"{ids.name} has {ids.layout.size} elements; the limit is {MAX_EXTENT}")


GROUPED_MATMUL = Op(grouped_matmul, _lower)
