"""What an activation costs in the epilogue of Hopper's largest tile."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from benchmarks.host.figure import Figure
from benchmarks.host.stalls import Count, code_of
from generator.compile import sass
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.space import persistent
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import arch_named
from tilewright.ops.matmul.kernel import Matmul

TARGETS = {"GELU": 11, "SiLU": 9, "GELU, tanh form": 9}


def basic_blocks(code: list[sass.Instruction]) -> list[list[sass.Instruction]]:
    branches = [(index + 1, one.target) for index, one in enumerate(code) if one.target is not None]
    edges = sorted({0, len(code)}.union(*branches))
    return [code[first:end] for first, end in itertools.pairwise(edges)]


def figures() -> Iterator[Figure]:
    """Instructions and stall clocks for each value, in the costliest copy in a 128x256 kernel (counted)"""
    kernel = Matmul(arch_named("sm_90a"), Wgmma(BFLOAT16, "nt", 128, 256, 64, 4), *persistent(cluster=(2, 1)))
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in TARGETS}
    for block in basic_blocks(code_of(kernel)):
        # Each takes one exponential a value. Only GELU has no reciprocal, and only SiLU has no FMA.
        opcodes = Counter(one.opcode for one in block)
        if values := opcodes["MUFU.EX2"]:
            name = "GELU" if not opcodes["MUFU.RCP"] else "GELU, tanh form" if opcodes["FFMA"] else "SiLU"
            count = Count.of(block)
            found[name].append((count.instructions / values, count.clocks / values))
    for name, most in TARGETS.items():
        instructions, clocks = max(found[name])
        yield Figure(
            name, f"{instructions:.1f} ({clocks:.1f} clocks)", f"at most {most}", instructions <= most
        )
