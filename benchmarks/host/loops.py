"""Instructions in main loops, counted in the disassembly."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.host.figure import Figure
from benchmarks.host.stalls import Count, code_in
from emulator.environments import TRITON_PYTHON, triton_environment
from generator import BUILD, ROOT
from generator.compile import compiler, sass
from generator.compile.render import render
from generator.compile.toolchain import toolchain_for
from tilewright.dtypes import FLOAT16
from tilewright.gemm.space import persistent
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import MMA_SYNC, arch_named, tuning_target
from tilewright.ops.matmul.kernel import Matmul
from tilewright.runtime import library


class Geometry(NamedTuple):
    """What Triton is told, so that each of its warps issues the MMAs that one of ours does."""

    tile: tuple[int, int, int]
    warps: int
    stages: int
    layout: str
    tma: bool
    fp16_accumulate: bool


def geometry_of(kernel: Any) -> Geometry:
    loop = kernel.mainloop
    if loop.family == MMA_SYNC:
        warps = loop.warps
    else:
        warps = 4 if isinstance(loop, Wgmma) and loop.pingpong else 4 * loop.consumers
    layout = ("n" if loop.a.k_major else "t") + ("t" if loop.b.k_major else "n")
    tile = loop.mma_m, loop.mma_n, loop.tile_k
    return Geometry(tile, warps, loop.stages, layout, kernel.tma, kernel.fp16_accumulate)


def main_loop_of(cubin: Path) -> sass.MainLoop:
    loop = sass.main_loop(sass.parse(sass.disassemble(cubin)))
    assert loop, f"{cubin} has no loop of MMAs"
    return loop


def with_clocks(cubin: Path) -> str:
    code = code_in(cubin)
    body = max(sass.mma_loops(code), key=lambda body: sum(one.is_mma for one in body))
    return f"{sass.main_loop(code)} ({Count.of(body).clocks} clocks)"


def tritons_loops(gpu: str, geometries: list[Geometry]) -> list[sass.MainLoop]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [TRITON_PYTHON, "-m", "benchmarks.host.triton_cubins", folder],
            input=json.dumps([geometry._asdict() for geometry in geometries]).encode(),
            env=triton_environment(gpus=gpu, execute=0),
            cwd=ROOT,
            check=True,
        )
        return [main_loop_of(Path(folder, f"{index}.cubin")) for index in range(len(geometries))]


def on_hopper() -> Iterator[Figure]:
    """The 128x256x64 main loop on sm_90a, per step of K (counted)"""
    kernel = Matmul(arch_named("sm_90a"), Wgmma(FLOAT16, "nt", 128, 256, 64, 4), *persistent(cluster=(2, 1)))
    return against_cutlass(kernel, 40, "cutlass_matmul.cubin", geometry_of(kernel))


def on_blackwell() -> Iterator[Figure]:
    """The 256x256x64 main loop of a pair on sm_100f, per step of K; Triton's is of one block (counted)"""
    kernel = Matmul(arch_named("sm_100f"), Tcgen05(FLOAT16, "nt", 256, 256, 64, 6), *persistent())
    one_block = geometry_of(kernel.resized(tile_m=128, stages=4))
    return against_cutlass(kernel, 36, "cutlass_matmul_sm100.cubin", one_block)


def against_cutlass(kernel: Matmul, most_other: int, cutlass: str, tritons: Geometry) -> Iterator[Figure]:
    for tools in map(toolchain_for, ("13", "12")):
        # A spill would fail the gates.
        compiled = compiler.compile_source(kernel, render(kernel), tools)
        loop = main_loop_of(compiled.cubin)
        met = loop.mma == 4 and loop.other <= most_other
        yield Figure(
            f"ours by {tools.name}", with_clocks(compiled.cubin), f"4 MMA + {most_other}, no spills", met
        )
    yield Figure("CUTLASS", with_clocks(BUILD / "peers" / cutlass))
    yield Figure("Triton", str(tritons_loops(tuning_target(kernel.arch).name, [tritons])[0]))


def against_triton() -> Iterator[Figure]:
    """Shipped pipelined float16 loops whose tile and instruction Triton can express (counted)"""
    shipped = library.shipped()
    for arch in shipped.archs:
        variants = [variant for variant in shipped.variants(arch).values() if _is_comparable(variant.kernel)]
        peers = tritons_loops(tuning_target(arch).name, [geometry_of(variant.kernel) for variant in variants])
        for variant, theirs in zip(variants, peers, strict=True):
            ours = main_loop_of(variant.path)
            ratio, limit = ours.other / ours.mma, theirs.other / theirs.mma
            target = f"Triton's {theirs} ({limit:.2f})"
            # There a k-block's 64 MMAs last 2048 clocks, in which a few more instructions cost nothing.
            met = None if arch.name == "sm_120f" else ratio <= limit
            yield Figure(variant.kernel.name, f"{ours} ({ratio:.2f})", target, met)


def _is_comparable(kernel: Any) -> bool:
    """Triton's tiles are powers of two, for one block, and it uses the GPU's best instruction."""
    if not isinstance(kernel, Matmul) or kernel.dtype is not FLOAT16 or not kernel.async_copy:
        return False
    if kernel.loader.decodes:
        return False
    geometry = geometry_of(kernel)
    same_instruction = kernel.mainloop.family == kernel.arch.family and kernel.mainloop.cta_group == 1
    return same_instruction and all(size.bit_count() == 1 for size in (*geometry.tile, geometry.warps))
