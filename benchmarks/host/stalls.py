"""Stall clocks: the least time for which one warp is held by a run of instructions.

ptxas gives each instruction the clocks that must pass before its warp issues the next. Their sum leaves out
every wait for memory or for another warp, so it is a lower bound, and no time.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from generator.compile import compiler, sass
from generator.compile.render import render
from generator.compile.toolchain import nvdisasm, run_tool, toolchain_for
from tilewright.core.kernel import Kernel

# An instruction's second word has a line of its own.
_SECOND_WORD = re.compile(r"^\s+/\* (0x[0-9a-f]{16}) \*/$", re.MULTILINE)
_STALL_SHIFT, _STALL_MASK = 41, 0xF


class Count(NamedTuple):
    instructions: int
    clocks: int

    @classmethod
    def of(cls, path: Iterable[sass.Instruction]) -> Count:
        stalls = [instruction.stall for instruction in path]
        return cls(len(stalls), sum(stalls))

    def __str__(self) -> str:
        return f"{self.instructions} ({self.clocks} clocks)"


def code_in(cubin: Path) -> list[sass.Instruction]:
    """As `sass.parse` gives it, with each instruction's stall."""
    text = run_tool(nvdisasm(), "--print-code", "--print-instruction-encoding", cubin)
    stalls = (int(word, 16) >> _STALL_SHIFT & _STALL_MASK for word in _SECOND_WORD.findall(text))
    return [one._replace(stall=stall) for one, stall in zip(sass.parse(text), stalls, strict=True)]


def code_of(kernel: Kernel[Any]) -> list[sass.Instruction]:
    return code_in(compiler.compile_source(kernel, render(kernel), toolchain_for("13")).cubin)
