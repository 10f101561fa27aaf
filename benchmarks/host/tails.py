"""The tail of cluster split-K: what one warp does after its last MMA."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterator

from benchmarks.host.figure import Figure
from benchmarks.host.stalls import Count, code_of
from generator.compile import sass
from tilewright.core.tile import WARPGROUP_WARPS, ceil_div
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.epilogues import ClusterReduce
from tilewright.gemm.space import cluster_split_k
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import arch_named
from tilewright.ops.matmul.kernel import Matmul

MOST_CLOCKS = 1500
# The instructions that mark each stage of cluster_reduce.cuh.
LAST_WAIT, SEND = r"WARPGROUP\.DEPBAR|LDTM", "STAS"
READ, ADD, STAGE, STORE = r"LDS\.128", "FADD", "STSM", r"STG\.E\.128"
BIAS, LOAD_RESIDUAL, ADD_RESIDUAL = "SHFL", r"LDG\.E\.128", "LDSM"


def cheapest_path(code: list[sass.Instruction], marks: list[str]) -> Count:
    """From the end of the MMAs to an exit, by way of instructions that match each of `marks` in turn.

    The marks stand in for the kernel's arguments, which decide each branch and how often a loop runs.
    """
    patterns = [re.compile(mark) for mark in (*marks, "EXIT")]
    start = max(index for index, one in enumerate(code) if re.match(LAST_WAIT, one.opcode))
    pending, seen = [(0, 0, start, 0)], set()
    while pending:
        clocks, instructions, index, passed = heapq.heappop(pending)
        if passed == len(patterns):
            return Count(instructions, clocks)
        if (index, passed) not in seen:
            seen.add((index, passed))
            now = passed + bool(patterns[passed].match(code[index].opcode))
            for successor in [*sass.successors(code, index), *[index] * (now == len(patterns))]:
                heapq.heappush(pending, (clocks + code[index].stall, instructions + 1, successor, now))
    raise LookupError(f"no path passes {marks}")


def marks_of(kernel: Matmul, splits: int, fused: bool) -> list[str]:
    """Of the busiest warp. If `fused`, the call has a bias and a residual."""
    epilogue, warps = ClusterReduce(), kernel.mainloop.consumers * WARPGROUP_WARPS
    pieces, squares = epilogue.pieces(kernel), epilogue.piece_cols(kernel) // 16
    if splits == 1:
        held = pieces // warps * squares
        return [*[LOAD_RESIDUAL] * held, BIAS, *[ADD_RESIDUAL] * held] * fused + [STORE] * held
    sent = [SEND] * (pieces // warps * 2 * squares)
    summed = [READ] * 2 * squares + [ADD] * (8 * squares * (splits - 1))
    finished = [LOAD_RESIDUAL, *summed, BIAS, ADD_RESIDUAL] if fused else summed
    return sent + [*finished, STAGE, *[STORE] * squares] * ceil_div(ceil_div(pieces, splits), warps)


def figures() -> Iterator[Figure]:
    """Instructions and stall clocks after the last MMA of cluster split-K, in the busiest warp (counted)"""
    for arch, family in (("sm_90a", Wgmma), ("sm_100f", Tcgen05)):
        for m, n, k, stages in ((128, 128, 64, 4), (16, 64, 128, 5)):
            kernel = Matmul(arch_named(arch), family(BFLOAT16, "nt", m, n, k, stages), *cluster_split_k())
            code = code_of(kernel)
            for splits in (1, 2, 3, 4, 8):
                plain, fused = (
                    cheapest_path(code, marks_of(kernel, splits, fuses)) for fuses in (False, True)
                )
                modelled = ClusterReduce().tail_clocks(kernel)[splits]
                yield Figure(
                    f"{arch} {m}x{n}, {splits} split(s)",
                    str(plain),
                    f"at most {MOST_CLOCKS}; modelled {modelled:.0f}; with bias and residual {fused.clocks}",
                    plain.clocks <= MOST_CLOCKS,
                )
