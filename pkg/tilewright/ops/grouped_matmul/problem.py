"""A grouped matmul as its kernels take it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.core.arguments import Address
from tilewright.core.kernel import Workspace
from tilewright.core.matrices import Matrices
from tilewright.core.quantized import STRIP_ROWS, Quantized
from tilewright.core.sizes import nominal_size, smallest
from tilewright.core.tile import WARP_THREADS, ceil_div
from tilewright.dtypes import FLOAT32, INT32
from tilewright.ops.grouped_matmul.glu import Glu

# ExpertSort has a thread for each.
MAX_EXPERTS = 1024
VECTOR = 8  # 16-bit elements in the widest load


class Sorted(NamedTuple):
    """What ExpertSort writes besides the groups' ends. rows.cuh explains slots and positions."""

    experts: Address  # of each group
    order: Address  # the slot at each position
    positions: Address  # of each slot, or -1
    weights: Address | None  # a layer's routing weight at each position, in float32


class Groups(NamedTuple):
    """Which rows are whose. Without ids, group e is expert e's, and slots are positions."""

    size: int
    ends: Address | None  # int32: the position at which each group ends
    ends_stride: int = 1
    ids: Matrices | None = None  # [tokens, top_k]
    weights: Matrices | None = None  # a layer's routing weights, of the same shape
    sorted: Sorted | None = None

    @classmethod
    def of(cls, ids: Matrices, experts: int, scratch: Workspace, weights: Matrices | None = None) -> Groups:
        slots = ids.rows * ids.cols
        if nominal_size(ids.rows) * ids.cols <= WARP_THREADS:
            return cls(slots, None, ids=ids, weights=weights)
        size = smallest(slots, experts)
        ends, *others = (scratch.reserve(INT32.size * length) for length in (size, size, slots, slots))
        sorted_weights = scratch.reserve(FLOAT32.size * slots) if weights else None
        return cls(size, ends, 1, ids, weights, Sorted._make((*others, sorted_weights)))

    @property
    def few_ids(self) -> bool:
        """Whether they fit the lanes of a warp. Each warp then sorts them itself, which saves a launch."""
        return self.ends is None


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
    glu: Glu | None = None  # it makes one column of the result from a gate's and an up's
    bias: Matrices | None = None
    mixture: Matrices | None = None  # the result of a layer, which is the weighted sum of this one's rows
    residual: Matrices | None = None  # added to that sum
    next_weights: Matrices | None = None  # what the layer's second matmul will read of the same experts
    batch_invariant: bool = False

    op, precision = "grouped_matmul", "strict"

    @property
    def a(self) -> Matrices:
        return self.x

    @property
    def b(self) -> Matrices:
        return self.weights

    @property
    def quantized(self) -> bool:
        return type(self.weights.dtype) is Quantized

    @property
    def has_odd_halves(self) -> bool:
        """Whether the up rows of quantised weights would start within a strip of scales."""
        return self.gated and not self.interleaved and self.out.cols % STRIP_ROWS != 0

    @property
    def can_decode(self) -> bool:
        """Whether the kernel that decodes quantised weights takes it. Batch invariance may not ask of x."""
        suits_x = self.x.cols % VECTOR == 0 and (self.batch_invariant or self.x.has_vectors)
        return suits_x and not self.has_odd_halves

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """batch, m, n and k."""
        return 1, self.slots, self.out.cols, self.x.cols

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def gated(self) -> bool:
        return self.glu is not None

    @property
    def interleaved(self) -> bool:
        return self.glu is not None and self.glu.interleaved

    @property
    def sorts(self) -> bool:
        """Whether ExpertSort runs first. A layer's second matmul finds that done."""
        return self.groups.sorted is not None and self.mixture is None

    def result_cols(self, tile_n: int) -> int:
        """Those that a tile of so many weights gives."""
        return tile_n // (2 if self.gated else 1)

    def col_tiles(self, tile_n: int) -> int:
        return max(1, ceil_div(self.out.cols, self.result_cols(tile_n)))

    def nominal(self, tile_m: int = 0) -> GroupedProblem:
        """With its tokens at the end of their range."""
        tokens = nominal_size(self.tokens)

        def resized(rows: Matrices, by_slot: bool) -> Matrices:
            return rows._replace(rows=tokens * (1 if by_slot else self.top_k))

        x, out = resized(self.x, self.gathers), resized(self.out, self.scatters)
        return replace(
            self, x=x, out=out, tokens=tokens, mixture=self.mixture and resized(self.mixture, True)
        )

    @property
    def active_experts(self) -> float:
        """The host never sees the ids. So it assumes a router that gives each token any top_k experts."""
        return self.experts * (1 - max(0, 1 - self.top_k / max(self.experts, 1)) ** self.tokens)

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
        fused += self.glu.key if self.glu else ""
        fused += "+invariant" * self.batch_invariant
        sizes = (self.tokens, self.top_k, self.experts, self.weights.rows, self.weights.cols)
        return (
            f"{self.op}{fused} {self.x.dtype} {'x'.join(map(str, sizes))} "
            f"x={self.x.layout_key} w={self.weights.transposed.layout_key} out={self.out.layout_key}"
        )
