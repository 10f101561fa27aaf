"""What the grouped matmuls of every family share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.matrices import Matrices
from tilewright.core.tile import VECTOR_BYTES, OperandTile, ceil_div
from tilewright.dtypes import FLOAT_DTYPES, HALF_DTYPES, DType
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import MAX_PATCHES
from tilewright.hardware import Gpu
from tilewright.ops.grouped_matmul.cost import AUXILIARY_SECONDS, grouped_cost, sum_seconds
from tilewright.ops.grouped_matmul.expert_sort import Route
from tilewright.ops.grouped_matmul.problem import GroupedProblem
from tilewright.ops.grouped_matmul.weighted_sum import WeightedSum, has_vectors


@dataclass(frozen=True)
class GroupedArguments(Arguments):
    m: int
    n: int
    k: int
    steps: int
    groups: int
    ends: Address
    ends_stride: Int64
    experts: Address | None
    positions: Address | None
    col_tiles: FastDivmod
    tile_cols: int  # of the result
    half_distance: int  # from the first half of a tile's columns to the second, in rows of the weights
    gated: int
    clears: int
    x: Address
    x_order: Address | None
    x_top_k: FastDivmod
    x_token_bytes: Int64
    x_choice_bytes: Int64
    out: Address
    out_order: Address | None
    out_top_k: FastDivmod
    out_token_bytes: Int64
    out_choice_bytes: Int64
    out_col_bytes: Int64
    out_has_vectors: int
    bias: Address | None
    bias_type: int
    bias_expert_bytes: Int64
    bias_col_bytes: Int64


@dataclass(frozen=True)
class GroupedKernel(Kernel[GroupedProblem]):
    op = "grouped_matmul"

    dtype: DType
    layout: str  # "nt": an expert's weights are stored [n, k]; "nn": [k, n]
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int

    @property
    @abstractmethod
    def dense(self) -> Kernel[MatmulProblem]:
        """The matmul with the same main loop and geometry."""

    @abstractmethod
    def resident_blocks(self, gpu: Gpu) -> int:
        """On one SM."""

    @abstractmethod
    def loader_values(self, problem: GroupedProblem) -> dict[str, Any]:
        """The arguments beyond GroupedArguments."""

    @cached_property
    def name(self) -> str:
        return f"grouped_{self.dense.name}"

    @property
    def threads(self) -> int:
        return self.dense.threads

    @property
    def mma_blocks(self) -> int:
        """That share each tile, as a cluster."""
        return 1

    @property
    def auxiliaries(self) -> tuple[Route, WeightedSum]:
        return Route(self.arch), WeightedSum(self.arch)

    @cached_property
    def a(self) -> OperandTile:
        return OperandTile.of(self.dtype, self.tile_m // self.mma_blocks, self.tile_k, k_major=True)

    @cached_property
    def half(self) -> OperandTile:
        """Of a tile of weights. The two are loaded apart, so that SwiGLU needs no variants."""
        return OperandTile.of(self.dtype, self.tile_n // 2, self.tile_k, k_major=self.layout == "nt")

    def violations(self) -> Iterator[str]:
        if self.dtype not in HALF_DTYPES or self.layout not in ("nt", "nn"):
            yield f"there is no {self.dtype} {self.layout} kernel"
        if self.tile_k not in (32, 64):
            yield "a gather takes 32 or 64 of K a step"
        if not self.half.k_major and self.half.swizzle_bytes < 128:
            yield "each half of a transposed tile needs rows of whole cache lines"
        yield from super().violations()

    def refusals(self, problem: GroupedProblem) -> Iterator[str]:
        if problem.x.dtype is not self.dtype:
            yield f"x is {problem.x.dtype}, not {self.dtype}"
        if self._most_tiles(problem) > MAX_PATCHES // 2:
            yield "it may have 2^30 tiles or more"

    def half_refusals(self, problem: GroupedProblem) -> Iterator[str]:
        """Why loads of 16 bytes could not start at the second half of the weights."""
        if problem.gated and not self.half.k_major and problem.out.cols * self.dtype.size % VECTOR_BYTES:
            yield f"the halves of {problem.weights.name} do not start on multiples of {VECTOR_BYTES} bytes"

    def cost(self, problem: GroupedProblem, gpu: Gpu) -> Cost:
        cost = grouped_cost(problem, gpu, self.dense, self.tile_m)
        routings = min(Route(self.arch).blocks(problem), 2) if problem.ids else 0
        return cost._replace(seconds=cost.seconds + routings * AUXILIARY_SECONDS + sum_seconds(problem, gpu))

    def launches(self, problem: GroupedProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        route, weighted_sum = self.auxiliaries
        arguments = self.arguments(**self._values(problem), **self.loader_values(problem))
        slots = max(1, gpu.sms * self.resident_blocks(gpu) // self.mma_blocks)
        blocks = min(self._most_tiles(problem), slots) * self.mma_blocks
        return [
            *route.sorting(problem, workspace),
            Launch(self, arguments, blocks, self.mma_blocks),
            *weighted_sum.mixing(problem),
        ]

    def _tile_cols(self, problem: GroupedProblem) -> int:
        return self.tile_n // 2 if problem.gated else self.tile_n

    def _col_tiles(self, problem: GroupedProblem) -> int:
        return max(1, ceil_div(problem.out.cols, self._tile_cols(problem)))

    def _most_tiles(self, problem: GroupedProblem) -> int:
        """Whatever the ids: each group may end in a tile of one row."""
        ragged = min(problem.groups.size, problem.slots)
        return max(1, ragged + (problem.slots - ragged) // self.tile_m) * self._col_tiles(problem)

    def _values(self, problem: GroupedProblem) -> dict[str, Any]:
        groups, out, bias = problem.groups, problem.out, problem.bias
        return {
            "m": problem.slots,
            "n": out.cols,
            "k": problem.x.cols,
            "steps": max(1, ceil_div(problem.x.cols, self.tile_k)),
            "groups": groups.size,
            "ends": groups.ends,
            "ends_stride": groups.ends_stride,
            "experts": groups.experts,
            "positions": groups.positions,
            "col_tiles": FastDivmod.of(self._col_tiles(problem)),
            "tile_cols": self._tile_cols(problem),
            "half_distance": out.cols if problem.gated else self.tile_n // 2,
            "gated": problem.gated,
            # Within a layer, nothing reads the rows that have no expert.
            "clears": not (problem.gated or problem.mixture),
            **_row_values("x", problem.x, problem, by_slot=problem.gathers),
            **_row_values("out", out, problem, by_slot=problem.scatters),
            "out_col_bytes": out.col_stride * out.dtype.size,
            "out_has_vectors": has_vectors(out),
            "bias": bias.address if bias else None,
            "bias_type": FLOAT_DTYPES.index(bias.dtype) if bias else 0,
            "bias_expert_bytes": bias.row_stride * bias.dtype.size if bias else 0,
            "bias_col_bytes": bias.col_stride * bias.dtype.size if bias else 0,
        }


def _row_values(name: str, rows: Matrices, problem: GroupedProblem, by_slot: bool) -> dict[str, Any]:
    """Rows in rows.cuh."""
    return {
        name: rows.address,
        f"{name}_order": problem.groups.order if by_slot else None,
        f"{name}_top_k": FastDivmod.of(max(problem.top_k, 1) if by_slot else 1),
        f"{name}_token_bytes": rows.row_stride * rows.dtype.size,
        f"{name}_choice_bytes": rows.batch_strides[0] * rows.dtype.size,
    }
