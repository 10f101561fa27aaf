"""The policies for quantised experts: on mma.sync for few rows, and on wgmma or tcgen05 for many."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.arguments import MapSpec
from tilewright.core.kernel import Cost, Launch, Workspace
from tilewright.core.nominal import nominal
from tilewright.core.quantized import STRIP_ROWS, WeightPacking
from tilewright.core.tile import OperandTile
from tilewright.gemm.kernel import Gemm, Loader
from tilewright.gemm.loaders import vector_refusals
from tilewright.gemm.quantized import prefill, split_k
from tilewright.gemm.quantized.decode import (
    ALTERNATING,
    HALF_ROWS,
    HALVES,
    TILE_M,
    TILE_N,
    HalvesArguments,
    QuantizedArguments,
)
from tilewright.hardware import Gpu
from tilewright.ops.grouped_matmul import cost
from tilewright.ops.grouped_matmul.loaders import READ_ONCE_TILES, GroupedTmaLoader
from tilewright.ops.grouped_matmul.problem import GroupedProblem
from tilewright.ops.grouped_matmul.rows import Rows
from tilewright.ops.grouped_matmul.scheduler import GroupScheduler, most_tiles


@dataclass(frozen=True)
class GroupedQuantizedArguments(QuantizedArguments):
    x: Rows


class GroupedQuantizedLoader(Loader):
    loads, layout_name, decodes, arguments = "cp", "quantized", True, GroupedQuantizedArguments

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        yield from vector_refusals(problem.x)
        if problem.has_odd_halves:
            yield f"the halves of {problem.weights.name} do not start on multiples of {STRIP_ROWS} rows"

    def values(self, gemm: Gemm, problem: Any) -> GroupedQuantizedArguments:
        return GroupedQuantizedArguments(
            (problem.weights.address,) * 2,
            WeightPacking.of(problem.weights.dtype),
            problem.out.cols if problem.gated and not problem.interleaved else HALF_ROWS,
            *(ALTERNATING if problem.interleaved else HALVES),
            read_once=cost.row_tiles_per_expert(nominal(problem), TILE_M) <= READ_ONCE_TILES,
            x=Rows.of(problem.x, problem, by_slot=problem.gathers),
        )


@dataclass(frozen=True)
class GroupedDecodingArguments(HalvesArguments):
    x: Rows
    sorted_x: MapSpec | None


class GroupedDecodingLoader(GroupedTmaLoader):
    layout_name, decodes, arguments = "quantized", True, GroupedDecodingArguments

    def weights_tile(self, gemm: Gemm) -> OperandTile:
        tile: OperandTile = gemm.mainloop.a if gemm.mainloop.swapped else gemm.mainloop.b
        return tile

    def violations(self, gemm: Gemm) -> Iterator[str]:
        yield from super().violations(gemm)
        yield from prefill.decoding_violations(gemm, self.weights_tile(gemm), self.loading_warps(gemm))

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        yield from self.x_refusals(problem)
        yield from prefill.decoding_refusals(problem)

    def cost_terms(self, gemm: Gemm, terms: Any) -> Any:
        return prefill.with_decoding(terms, self.weights_tile(gemm))

    def values(self, gemm: Gemm, problem: Any) -> GroupedDecodingArguments:
        apart = problem.out.cols if problem.gated else self.weights_tile(gemm).rows // 2
        return GroupedDecodingArguments(
            weights=(problem.weights.address,) * 2,
            packing=WeightPacking.of(problem.weights.dtype),
            half_distance=1 if problem.interleaved else apart,
            row_step=1 + problem.interleaved,
            x=Rows.of(problem.x, problem, by_slot=problem.gathers),
            sorted_x=self.sorted_x(gemm, problem),
        )


class QuantizedGroupScheduler(GroupScheduler):
    """Its blocks are persistent unless they split K."""

    def best_split(self, gemm: Any, problem: Any, gpu: Gpu) -> tuple[Cost, int]:
        row_tiles = sum(cost.expected_tiles(problem, TILE_M, TILE_M).values())
        number = max(1, round(row_tiles)) * problem.col_tiles(TILE_N)
        rows = min(TILE_M, problem.slots / row_tiles)
        tiles = split_k.Tiles(problem.weights.dtype, number, most_tiles(gemm, problem), rows, problem.nbytes)
        return split_k.best_split(gemm, tiles, gpu, may_split=not problem.batch_invariant)

    def multiplying(
        self, gemm: Gemm, problem: GroupedProblem, gpu: Gpu, workspace: Workspace
    ) -> list[Launch]:
        _, splits = self.best_split(gemm, nominal(problem), gpu)
        return split_k.split_launches(
            gemm,
            splits,
            lambda each: self.launch(gemm, problem, gpu, each, persistent=splits == 1),
            workspace,
        )
