"""Geometries that release 0.1 could build and that no longer fit, each with the one that takes its place.

A stored CONFIGS= file may ask for one, and a program's Config with it. Where nothing fits such a config
exactly, both get the successor.
"""

from __future__ import annotations

import dataclasses

from tilewright.config import SIZES, Config

# By op and family: a tile, the stages that it has lost, and its successor's tile and stages.
RETIRED = {
    # A stage also holds its scales.
    ("scaled_matmul", "wgmma"): (
        ((64, 16, 128), range(20, 22), (64, 16, 128, 19)),
        ((64, 32, 128), range(17, 18), (64, 32, 128, 16)),
        ((64, 64, 128), range(13, 14), (64, 64, 128, 12)),
        ((128, 32, 128), range(10, 11), (128, 32, 128, 9)),
        ((128, 64, 128), range(8, 9), (128, 64, 128, 7)),
        ((128, 128, 128), range(6, 7), (128, 128, 128, 5)),
    ),
    # The stages leave the epilogue too little shared memory.
    ("grouped_matmul", "wgmma"): (
        ((64, 128, 64), range(9, 10), (64, 128, 64, 8)),
        ((128, 64, 64), range(9, 10), (128, 64, 64, 8)),
    ),
    # The weights are the MMA's rows, so tile_n must be an M that it has, and decides whether it is 2-CTA.
    ("grouped_matmul", "tcgen05"): (
        ((64, 128, 64), range(9, 10), (64, 128, 64, 8)),
        ((64, 192, 64), range(2, 7), (64, 128, 64, 8)),
        ((128, 192, 64), range(2, 6), (128, 256, 64, 6)),
        ((256, 64, 64), range(2, 11), (256, 256, 64, 6)),
        ((256, 128, 64), range(5, 9), (256, 256, 64, 6)),
        ((256, 192, 64), range(2, 8), (256, 256, 64, 6)),
    ),
}


def successors(config: Config, op: str, family: str) -> list[Config]:
    """The config with other sizes, for each retired geometry that it admits."""
    asked = [getattr(config, name) for name in SIZES]
    found = dict.fromkeys(
        successor
        for tile, lost_stages, successor in RETIRED.get((op, family), ())
        for stages in lost_stages
        if all(size in (None, own) for size, own in zip(asked, (*tile, stages), strict=True))
    )
    return [dataclasses.replace(config, **dict(zip(SIZES, sizes, strict=True))) for sizes in found]  # type: ignore[arg-type]
