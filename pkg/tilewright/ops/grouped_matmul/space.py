"""The grouped matmul variants that the tuner chooses from. tw.moe runs on the same ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.space import Group, Space
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3
from tilewright.gemm.kernel import Mainloop
from tilewright.gemm.mma_sync import MmaSync
from tilewright.gemm.quantized.decode import QuantizedMmaSync, QuantizedProduct
from tilewright.gemm.space import MMA, alone, both_dtypes
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import MMA_SYNC, Arch
from tilewright.ops.grouped_matmul.epilogues import BoxScatter, Scatter, SwappedScatter
from tilewright.ops.grouped_matmul.fp8 import ExpertProduct, Fp8GroupedMatmul, Fp8GroupedTmaLoader
from tilewright.ops.grouped_matmul.kernel import GroupedMatmul
from tilewright.ops.grouped_matmul.loaders import GroupedPointerLoader, GroupedTmaLoader
from tilewright.ops.grouped_matmul.quantized import (
    GroupedDecodingLoader,
    GroupedQuantizedLoader,
    QuantizedGroupScheduler,
)
from tilewright.ops.grouped_matmul.scheduler import GroupScheduler

# For decode, by layout: tile_m, tile_n, stages. They ship in any case. Each is the narrowest that its layout
# allows, and two of its blocks fit an SM.
SPLIT_TILES = {"nt": (16, 64, 10), "nn": (16, 128, 5)}
# tile_m, tile_n, stages, ping-pong.
WGMMA_TILES = (
    (128, 256, 4, False),
    (128, 128, 6, True),
    (64, 128, 8, False),
    (64, 256, 4, True),
    (64, 64, 12, False),
)
# tile_m, tile_n, stages. The first is a pair's, which serves any number of rows.
TCGEN05_TILES = ((256, 256, 6), (64, 128, 8), (64, 64, 13), (128, 128, 6), (128, 256, 8), (256, 128, 4))
# tile_m, tile_n, tile_k, stages, warps_m, warps_n.
MMA_SYNC_TILES = (
    (128, 128, 32, 3, 2, 2),
    (16, 128, 64, 4, 1, 4),
    (64, 128, 32, 4, 2, 2),
    (128, 256, 32, 4, 2, 4),
    (32, 128, 64, 4, 1, 4),
    (16, 64, 64, 4, 1, 2),
)
# How many of each family's tiles, from the first on, ship in any case.
ALWAYS_SHIPPED = {"wgmma": 2, "tcgen05": 2, MMA_SYNC: 3}


def grouped(arch: Arch, loop: Mainloop, loads: str = "cp", may_split: bool = False) -> GroupedMatmul:
    if loop.family == MMA_SYNC:
        return GroupedMatmul(arch, loop, GroupScheduler(), GroupedPointerLoader(loads), MMA, Scatter())
    if isinstance(loop, Tcgen05):
        loop = replace(loop, swap=True)
    epilogue = SwappedScatter() if loop.swapped else BoxScatter()
    return GroupedMatmul(arch, loop, GroupScheduler(may_split), GroupedTmaLoader(), MMA, epilogue)


def _fast(arch: Arch, baseline: bool) -> Iterator[Group]:
    for layout in ("nt", "nn"):
        loops: list[Mainloop]
        if arch.family == "wgmma":
            loops = [
                Wgmma(BFLOAT16, layout, m, n, 64, stages, pingpong) for m, n, stages, pingpong in WGMMA_TILES
            ]
        elif arch.family == "tcgen05":
            loops = [Tcgen05(BFLOAT16, layout, m, n, 64, stages) for m, n, stages in TCGEN05_TILES]
        else:
            loops = [MmaSync(BFLOAT16, layout, *sizes) for sizes in MMA_SYNC_TILES]
        for loop in loops[: ALWAYS_SHIPPED[arch.family]] if baseline else loops:
            yield both_dtypes(grouped(arch, loop))
        if arch.family != MMA_SYNC:
            m, n, stages = SPLIT_TILES[layout]
            narrow = replace(loops[0], tile_m=m, tile_n=n, stages=stages)
            yield both_dtypes(grouped(arch, narrow, may_split=True))


def fp8_variants(arch: Arch) -> Iterator[Fp8GroupedMatmul]:
    """One for decode and one for prefill. On mma.sync, the first also takes a result of any strides."""
    product = ExpertProduct()
    loop: Mainloop
    for m, n, *others in ((16, 64, 4, 1, 2), (128, 128, 3, 4, 2))[: 2 if arch.family == MMA_SYNC else 1]:
        loop = MmaSync(FLOAT8_E4M3, "nt", m, n, 128, *others)
        yield Fp8GroupedMatmul(arch, loop, GroupScheduler(), GroupedPointerLoader("cp"), product, Scatter())
    if arch.family != MMA_SYNC:
        kind = Wgmma if arch.family == "wgmma" else Tcgen05
        for (m, n, stages), epilogue in (
            (SPLIT_TILES["nt"], SwappedScatter()),
            ((128, 128, 6), BoxScatter()),
        ):
            loop = kind(FLOAT8_E4M3, "nt", m, n, 128, stages)
            yield Fp8GroupedMatmul(
                arch, loop, GroupScheduler(loop.swapped), Fp8GroupedTmaLoader(), product, epilogue
            )


def _baseline(arch: Arch) -> Iterator[Group]:
    # Synchronous loads take any operands, so this alone makes every valid problem run.
    yield both_dtypes(grouped(arch, MmaSync(BFLOAT16, "nt", 64, 64, 32, 2, 2, 2), "ld"))
    policies = QuantizedGroupScheduler(), GroupedQuantizedLoader(), QuantizedProduct(), Scatter()
    yield both_dtypes(GroupedMatmul(arch, QuantizedMmaSync.on(arch), *policies))
    if arch.family != MMA_SYNC:
        is_hopper = arch.family == "wgmma"
        loop = (
            Wgmma(BFLOAT16, "nt", 128, 256, 64, 4) if is_hopper else Tcgen05(BFLOAT16, "nt", 256, 256, 64, 6)
        )
        yield both_dtypes(replace(grouped(arch, loop), loader=GroupedDecodingLoader()))
    yield from alone(fp8_variants(arch))
    yield from _fast(arch, baseline=True)


SPACE = Space(lambda arch: _fast(arch, baseline=False), _baseline)
