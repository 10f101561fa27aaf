"""tw.grouped_matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.config import Config
from tilewright.core.arguments import Address
from tilewright.core.kernel import Workspace
from tilewright.core.lowering import Operand, Output, Statement
from tilewright.core.matrices import Matrices, broadcast_strides
from tilewright.dtypes import BFLOAT16, FLOAT16, DType, as_dtype
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.matmul import FLOAT_DTYPES, MAX_EXTENT
from tilewright.runtime.op import Op

HALF_DTYPES = (FLOAT16, BFLOAT16)
INT32 = as_dtype("int32")
ID_DTYPES = (INT32, as_dtype("uint32"), as_dtype("int64"))
# Routing has a thread for each.
MAX_EXPERTS = 1024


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


class Groups(NamedTuple):
    """Arrays of int32 that say which rows are whose. rows.cuh explains slots and positions."""

    size: int
    ends: Address  # the position at which each group ends
    ends_stride: int = 1
    # These three exist only where ids are routed. Otherwise group e is expert e's, and slots are positions.
    experts: Address | None = None  # of each group
    order: Address | None = None  # the slot at each position
    positions: Address | None = None  # of each slot, or -1

    @classmethod
    def reserve(cls, scratch: Workspace, slots: int, experts: int) -> Groups:
        size = min(slots, experts)
        ends, *others = (scratch.reserve(INT32.size * length) for length in (size, size, slots, slots))
        return cls(size, ends, 1, *others)


class Mixture(NamedTuple):
    """The weighted sum that follows a layer's last matmul."""

    weights: Matrices  # [tokens, top_k]
    out: Matrices


@dataclass(frozen=True)
class GroupedProblem:
    """Each of tokens x top_k rows of x, times its expert's weights.

    x and out hold a row for each position; or, if the problem gathers or scatters, a row for each token,
    with the choices as their inner batch axis. The experts are the inner batch axis of the weights.
    """

    x: Matrices
    weights: Matrices
    out: Matrices
    tokens: int
    top_k: int
    experts: int
    groups: Groups
    gathers: bool = False
    scatters: bool = False
    gated: bool = False  # the result is silu(first half of the columns) * second half
    bias: Matrices | None = None
    ids: Matrices | None = None  # [tokens, top_k], to be routed into `groups` first
    mixture: Mixture | None = None

    @property
    def op(self) -> str:
        return "grouped_matmul"

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def active_experts(self) -> float:
        """The host never sees the ids, so all that depends on them is for uniform ones."""
        return self.experts * (1 - (1 - 1 / self.experts) ** self.slots) if self.experts else 0

    @property
    def flops(self) -> int:
        return 2 * self.slots * self.weights.rows * self.weights.cols

    @property
    def nbytes(self) -> int:
        rows = sum(one.nbytes((self.top_k, 1)) for one in (self.x, self.out))
        return rows + round(self.active_experts * self.weights.nbytes((1, 1)))

    @property
    def key(self) -> str:
        features = ("gathers", "scatters", "gated", "bias", "mixture")
        fused = "".join(f"+{feature}" for feature in features if getattr(self, feature))
        sizes = (self.tokens, self.top_k, self.experts, self.weights.rows, self.weights.cols)
        return (
            f"{self.op}{fused} {self.x.dtype} {'x'.join(map(str, sizes))} "
            f"x={self.x.layout_key} w={self.weights.transposed.layout_key} out={self.out.layout_key}"
        )


def _state(
    x: Operand,
    weights: Operand,
    expert_ids: Operand | None,
    offsets: Operand | None,
    bias: Operand | None,
    out: Output,
) -> Statement:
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
        return Statement(result.layout, [])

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
    return Statement(result.layout, [problem], scratch_bytes=scratch.nbytes)


def as_matrices(operand: Operand, batch_axis: int = 1) -> Matrices:
    """A vector is one column; of three axes, one is the batch."""
    layout = operand.layout
    axes = list(zip(layout.shape, broadcast_strides(layout.shape, layout.strides, 0), strict=True))
    _, batch_stride = axes.pop(batch_axis) if len(axes) == 3 else (1, 0)
    (rows, row_stride), (cols, col_stride), *_ = *axes, (1, 0)
    place = operand.name, Address(operand.slot), layout.alignment
    return Matrices(*place, layout.dtype, rows, cols, row_stride, col_stride, (batch_stride, 0))


def require_shape(operand: Operand, why: str, *shapes: tuple[int, ...]) -> None:
    if operand.layout.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ShapeError(f"{operand.name} is {operand.layout.shape}; it must be {allowed}, {why}")
    if max(operand.layout.shape) > MAX_EXTENT:
        raise UnsupportedError(f"{operand.name} is {operand.layout.shape}; no size may exceed {MAX_EXTENT}")


def require_dtype(operand: Operand, dtypes: tuple[DType, ...]) -> None:
    if operand.layout.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise UnsupportedError(f"{operand.name} is {operand.layout.dtype}; it must be {allowed}")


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


GROUPED_MATMUL = Op(grouped_matmul, _state)
