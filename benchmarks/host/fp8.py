"""The steps of the fp8 loops, in which consumers scale each k-block and add it in float32."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from benchmarks.host.figure import Figure
from benchmarks.host.stalls import Count, code_of
from generator.compile import sass
from tilewright.dtypes import FLOAT8_E4M3
from tilewright.gemm.fp8.products import ScaledTcgen05, ScaledWgmma
from tilewright.gemm.space import persistent
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import arch_named
from tilewright.ops.grouped_matmul.space import fp8_variants
from tilewright.ops.scaled_matmul.kernel import ScaledMatmul

MOST_ON_HOPPER = 100


def _on_hopper(tile_m: int, stages: int, cluster: tuple[int, int]) -> tuple[Count, int]:
    """For 128x128x128 of the tile; and the loop's global loads."""
    loop = Wgmma(FLOAT8_E4M3, "nt", tile_m, 128, 128, stages)
    (step,) = sass.mma_loops(
        code_of(ScaledMatmul(arch_named("sm_90a"), loop, *persistent(ScaledWgmma(), cluster)))
    )
    count = Count(*(-(-total * 128 // tile_m) for total in Count.of(step)))
    return count, sum(one.opcode.startswith(("LDG", "LD.")) for one in step)


def _promotion(code: list[sass.Instruction]) -> list[sass.Instruction]:
    """The shortest loop that loads from TMEM and adds."""
    loops = (code[one.target : last + 1] for last, one in enumerate(code) if one.target is not None)
    wanted = ("LDTM", "FFMA")
    return min(
        (body for body in loops if all(any(one.opcode.startswith(word) for one in body) for word in wanted)),
        key=len,
    )


def _of_experts(arch: str) -> Count:
    """The tile of 128 rows. Loading the next scales is among them, though only every fourth step does it."""
    (code,) = (code_of(kernel) for kernel in fp8_variants(arch_named(arch)) if kernel.tile_m == 128)
    return Count.of(sass.mma_loops(code)[0] if arch == "sm_90a" else _promotion(code))


def figures() -> Iterator[Figure]:
    """A consumer warp's instructions and stall clocks for one k-block of fp8 (counted)"""
    count, loads = _on_hopper(256, 3, (1, 2))
    subject = "sm_90a, 256x128 tile"
    yield Figure(
        f"{subject}, for 128x128x128",
        str(count),
        f"at most {MOST_ON_HOPPER}",
        count.instructions <= MOST_ON_HOPPER,
    )
    yield Figure(f"{subject}, global loads among them", str(loads), "none", loads == 0)
    yield Figure("sm_90a, 128x128 tile", str(_on_hopper(128, 5, (2, 1))[0]))

    loop = Tcgen05(FLOAT8_E4M3, "nt", 256, 256, 128, 6)
    step = _promotion(code_of(ScaledMatmul(arch_named("sm_100f"), loop, *persistent(ScaledTcgen05(True)))))
    opcodes = Counter(one.opcode.partition(".")[0] for one in step)
    target = f"{opcodes['FFMA2']} FFMA2, and no FFMA"
    yield Figure(
        "sm_100f, 256x256 tile of a pair, block scales", str(Count.of(step)), target, not opcodes["FFMA"]
    )
    for arch in ("sm_90a", "sm_100f"):
        yield Figure(f"{arch}, 128x128 tile of experts", str(_of_experts(arch)))
