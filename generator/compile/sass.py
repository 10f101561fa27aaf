"""Reads nvdisasm's output: instructions, where control can go, and the main loop."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from generator.compile.toolchain import nvdisasm, run_tool

_LABEL = re.compile(r"^(\.L_\w+):")
_INSTRUCTION = re.compile(
    r"/\*[0-9a-f]{4,}\*/\s+(?P<guard>@!?U?P\w+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);"
)
_MMA = re.compile(r"[HQI]G?MMA|UTC\w*MMA")


class Instruction(NamedTuple):
    guarded: bool
    opcode: str
    operands: str
    target: int | None  # the index that it branches to
    stall: int = 0  # clocks until its warp may issue again, for whoever reads them from the encoding

    def __str__(self) -> str:
        return f"{self.opcode} {self.operands}"

    @property
    def is_mma(self) -> bool:
        return bool(_MMA.match(self.opcode))

    @property
    def is_padding(self) -> bool:
        """Some versions of ptxas fill the wait after an MMA with an addition into the zero register."""
        return self.opcode == "UIADD3" and set(self.operands.split(", ")) <= {"URZ", "UPT"}


class MainLoop(NamedTuple):
    mma: int
    other: int

    def __str__(self) -> str:
        return f"{self.mma} MMA + {self.other}"


def disassemble(cubin: Path) -> str:
    return run_tool(nvdisasm(), "--print-code", cubin)


def parse(disassembly: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    matches: list[re.Match[str]] = []
    for line in disassembly.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(matches)
        elif match := _INSTRUCTION.search(line):
            matches.append(match)

    def target(match: re.Match[str]) -> int | None:
        label = re.search(r"\.L_\w+", match["operands"])
        return labels[label[0]] if label and match["opcode"].startswith("BRA") else None

    return [Instruction(bool(m["guard"]), m["opcode"], m["operands"].strip(), target(m)) for m in matches]


def successors(code: list[Instruction], index: int) -> Iterator[int]:
    instruction = code[index]
    if instruction.target is not None:
        yield instruction.target
    # A branch may carry its condition as an operand: `BRA.U !UP0, label`, `BRA.DIV UR4, label`.
    always = not instruction.guarded and "," not in instruction.operands
    ends_path = always and (instruction.target is not None or instruction.opcode in ("EXIT", "BPT.TRAP"))
    if not ends_path and index + 1 < len(code):
        yield index + 1


def mma_loops(code: list[Instruction]) -> list[list[Instruction]]:
    """The innermost loops that hold MMAs, without their padding or a barrier's retry path."""
    spans = [
        (instruction.target, index)
        for index, instruction in enumerate(code)
        if instruction.target is not None and instruction.target <= index
    ]
    loops = [
        (first, last)
        for first, last in spans
        if any(instruction.is_mma for instruction in code[first:last]) and _is_loop(code, first, last)
    ]
    innermost = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    return [[one for one in code[first : last + 1] if not one.is_padding] for first, last in innermost]


def main_loop(code: list[Instruction]) -> MainLoop | None:
    """The innermost loop with the most MMAs."""

    def count(body: list[Instruction]) -> MainLoop:
        mma = sum(instruction.is_mma for instruction in body)
        return MainLoop(mma, len(body) - mma)

    return max(map(count, mma_loops(code)), default=None)


def _is_loop(code: list[Instruction], first: int, last: int) -> bool:
    """A retry path also ends in a backward branch, but can be reached without passing that one's target."""
    pending, reached = [0], {first}
    while pending:
        if (index := pending.pop()) not in reached:
            reached.add(index)
            pending += successors(code, index)
    return last not in reached
