"""The loader with which wgmma and tcgen05 take quantised weights: see decoded_tile.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.arguments import MapSpec, Pair
from tilewright.core.matrices import Matrices
from tilewright.core.quantized import WeightPacking
from tilewright.core.tile import WARPGROUP_WARPS, OperandTile, tma_refusals
from tilewright.dtypes import FLOAT32
from tilewright.gemm import dequantize
from tilewright.gemm.cost import Tiling
from tilewright.gemm.kernel import Gemm
from tilewright.gemm.loaders import DenseLoader
from tilewright.gemm.quantized.decode import HalvesArguments

TILE_K = 64
# An estimate, from the 150 instructions in which a warp copies and decodes 16 rows of a k-block.
ROW_CLOCKS = 12


def decoding_refusals(problem: Any) -> Iterator[str]:
    dtype = problem.b.dtype
    yield from dequantize.rounding_refusals(problem)
    if problem.batch_invariant:
        yield "it is not batch-invariant"
    if dtype.group_size == 16 and dtype.scale_dtype is FLOAT32:
        yield "a lane's scales must fit one word"


def decoding_violations(gemm: Gemm, weights: OperandTile, warps: int) -> Iterator[str]:
    if gemm.layout != "nt" or gemm.dtype.size != 2 or gemm.tile_k != TILE_K or weights.rows % 32:
        yield f"weights are decoded to 16 bits as nt, in halves of whole strips and k-blocks of {TILE_K}"
    if gemm.stages < warps or not gemm.scheduler.persistent or gemm.scheduler.cluster != (1, 1):
        yield f"each of a persistent block's {warps} decoding warps fills a stage of its own"


def with_decoding(terms: Tiling, weights: OperandTile) -> Tiling:
    """Codes pass through shared memory once, and are a quarter to a half of their values."""
    return terms._replace(
        stage_bytes=terms.stage_bytes - weights.nbytes * 2 // 3,
        shared_read_bytes=terms.shared_read_bytes + weights.nbytes * 2 // 3,
        fill_clocks=ROW_CLOCKS * weights.rows,
        decodes=True,
    )


@dataclass(frozen=True)
class DecodingArguments(HalvesArguments):
    x: MapSpec
    batches: Pair


class DecodingLoader(DenseLoader):
    """Of one weight, or of a gate and its up."""

    loads, layout_name, decodes, arguments = "tma", "quantized", True, DecodingArguments

    def producer_warps(self, gemm: Gemm) -> int:
        return WARPGROUP_WARPS * (2 if gemm.mainloop.family == "tcgen05" else 1)

    def loading_warps(self, gemm: Gemm) -> int:
        """On tcgen05, the last producer warp issues the MMAs."""
        return int(min(self.producer_warps(gemm) - (gemm.mainloop.family == "tcgen05"), gemm.stages))

    def violations(self, gemm: Gemm) -> Iterator[str]:
        yield from decoding_violations(gemm, gemm.mainloop.b, self.loading_warps(gemm))
        yield from gemm.mainloop.a.violations()

    def why_unreadable(self, gemm: Gemm, operand: str, stored: Matrices) -> tuple[str, ...]:
        return tma_refusals(stored) if operand == "a" else ()

    def refusals(self, gemm: Gemm, problem: Any) -> Iterator[str]:
        yield from super().refusals(gemm, problem)
        yield from decoding_refusals(problem)

    def cost_terms(self, gemm: Gemm, terms: Tiling) -> Tiling:
        return with_decoding(terms, gemm.mainloop.b)

    def values(self, gemm: Gemm, problem: Any) -> DecodingArguments:
        up = getattr(problem, "up", None)
        return DecodingArguments(
            weights=(problem.b.address, (up or problem.b).address),
            packing=WeightPacking.of(problem.b.dtype),
            half_distance=0 if up else gemm.tile_n // 2,
            row_step=1,
            x=gemm.mainloop.a.tensor_map(problem.a, problem.batches),
            batches=Pair(*problem.a.distinct(problem.batches)),
        )
