"""The host's half of banded_scheduler.cuh: how many rows of patches make a band."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.tile import ceil_div

MAX_PATCHES = (1 << 31) - 1


@dataclass(frozen=True)
class BandedArguments(Arguments):
    patches: int
    full_bands: int
    patches_per_matrix: FastDivmod
    patches_per_band: FastDivmod
    band_rows: FastDivmod
    last_band_rows: FastDivmod
    inner_batches: FastDivmod


class BandedOrder(NamedTuple):
    """A patch is the tiles that one cluster computes together."""

    patch_m: int
    patch_n: int
    rows: int  # of patches in one matrix
    cols: int
    patches: int  # in all matrices
    clusters: int  # that run at once
    band_rows: int

    @classmethod
    def over(cls, batch: int, m: int, n: int, patch_m: int, patch_n: int, slots: int) -> BandedOrder:
        rows, cols = ceil_div(m, patch_m), ceil_div(n, patch_n)
        patches = batch * rows * cols
        clusters = min(patches, slots)
        # A wave reads the least when its patches form a square. Bands are then evened out.
        square_rows = math.sqrt(clusters * patch_n / patch_m)
        bands = max(1, round(rows / square_rows))
        return cls(patch_m, patch_n, rows, cols, patches, clusters, ceil_div(rows, bands))

    def arguments(self, inner_batches: int) -> dict[str, Any]:
        full_bands, last_band_rows = divmod(self.rows, self.band_rows)
        return {
            "patches": self.patches,
            "full_bands": full_bands,
            "patches_per_matrix": FastDivmod.of(self.rows * self.cols),
            "patches_per_band": FastDivmod.of(self.band_rows * self.cols),
            "band_rows": FastDivmod.of(self.band_rows),
            "last_band_rows": FastDivmod.of(last_band_rows or 1),
            "inner_batches": FastDivmod.of(inner_batches),
        }
