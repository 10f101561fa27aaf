"""A grouped matmul as its kernels take it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.arguments import Address
from tilewright.core.kernel import Workspace
from tilewright.core.matrices import Matrices
from tilewright.dtypes import INT32

# ExpertSort has a thread for each.
MAX_EXPERTS = 1024
VECTOR = 8  # 16-bit elements in the widest load


class Groups(NamedTuple):
    """Arrays of int32 that say which rows are whose. rows.cuh explains slots and positions."""

    size: int
    ends: Address  # the position at which each group ends
    ends_stride: int = 1
    # These three exist only where ids are sorted. Otherwise group e is expert e's, and slots are positions.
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
    ids: Matrices | None = None  # [tokens, top_k], to be sorted into `groups` first
    mixture: Mixture | None = None

    op, precision = "grouped_matmul", "strict"

    @property
    def a(self) -> Matrices:
        return self.x

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """batch, m, n and k."""
        return 1, self.slots, self.out.cols, self.x.cols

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
