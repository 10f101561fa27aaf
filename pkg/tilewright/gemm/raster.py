"""Rasterisation: the order of tiles that keeps a wave's operands in L2. See scheduler/raster.cuh."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.kernel import Cost
from tilewright.core.tile import ceil_div
from tilewright.gemm.problem import MatmulProblem


class RasterOrder(NamedTuple):
    """Cluster tiles, each of which one cluster computes, go down the columns of a band of rows."""

    tile_m: int  # of a cluster tile
    tile_n: int
    rows: int  # of cluster tiles in one matrix
    cols: int
    tiles: int  # in all matrices
    clusters: int  # that run at once
    band_rows: int

    @classmethod
    def over(cls, batch: int, m: int, n: int, tile_m: int, tile_n: int, slots: int) -> RasterOrder:
        rows, cols = ceil_div(m, tile_m), ceil_div(n, tile_n)
        tiles = batch * rows * cols
        clusters = min(tiles, slots)
        # A wave reads the least when its tiles form a square. Bands are then evened out.
        square_rows = math.sqrt(clusters * tile_n / tile_m)
        bands = max(1, round(rows / square_rows))
        return cls(tile_m, tile_n, rows, cols, tiles, clusters, ceil_div(rows, bands))

    def dram_bytes(self, problem: MatmulProblem, l2_bytes: float) -> float:
        """Each band reads all of B, and each wave along a band reads the band's A, unless they stay in L2."""
        _, m, n, k = problem.sizes
        band_bytes = min(m, self.band_rows * self.tile_m) * k * problem.a.dtype.size
        b_bytes = n * k * problem.b.dtype.size
        a_passes = 1.0 if band_bytes <= l2_bytes else max(1, self.band_rows * self.cols / self.clusters)
        b_passes = 1.0 if band_bytes + b_bytes <= l2_bytes else self.rows / self.band_rows
        b_passes = min(b_passes, max(1, self.rows * self.cols / self.clusters))
        a, b, c = problem.operand_bytes
        return a * a_passes + b * b_passes + c


A = TypeVar("A", bound="RasterArguments")


@dataclass(frozen=True)
class RasterArguments(Arguments):
    tiles: int  # cluster tiles
    full_bands: int
    tiles_per_matrix: FastDivmod
    tiles_per_band: FastDivmod
    band_rows: FastDivmod
    last_band_rows: FastDivmod
    inner_batches: FastDivmod
    k_blocks: int
    k_blocks_per_split: int  # 0 if K is not split

    @classmethod
    def of(
        cls: type[A],
        order: RasterOrder,
        problem: MatmulProblem,
        tile_k: int,
        k_blocks_per_split: int,
        **others: Any,
    ) -> A:
        full_bands, last_band_rows = divmod(order.rows, order.band_rows)
        return cls(
            tiles=order.tiles,
            full_bands=full_bands,
            tiles_per_matrix=FastDivmod.of(order.rows * order.cols),
            tiles_per_band=FastDivmod.of(order.band_rows * order.cols),
            band_rows=FastDivmod.of(order.band_rows),
            last_band_rows=FastDivmod.of(last_band_rows or 1),
            inner_batches=FastDivmod.of(problem.batches[0]),
            k_blocks=max(1, ceil_div(problem.a.cols, tile_k)),
            k_blocks_per_split=k_blocks_per_split,
            **others,
        )


class Schedule(NamedTuple):
    cost: Cost
    order: RasterOrder
    splits: int = 1  # of K
    k_blocks_per_split: int = 0  # 0 if K is left whole
