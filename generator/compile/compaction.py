"""Rewrites PTX so that it zips to half the size. A cubin carries its PTX, which is half of its bytes.

The front end numbers thousands of registers and writes each once, so no two lines of an unrolled loop are
alike. Once short-lived registers share names, they repeat. Every statement keeps its line, so the line that
a fault names can be read in either text.
"""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

_STEM = r"%(?:p|rs|r|rd|f|fd)"
_REGISTER = re.compile(rf"{_STEM}\d+\b")
_DECLARED = re.compile(rf"{_STEM}(?:<|\d+)")
_STATEMENT = re.compile(r"(?P<label>[$\w]+:(?!:))|(?P<guard>@\S+\s+)?(?P<opcode>[\w.:]+)(?P<operands>[^;]*);")
_DESTINATIONS = re.compile(r"\s*(?:\{[^}]*\}|[^,\[]*)")


@dataclass
class _Lifetime:
    first: int  # statements are counted
    last: int
    # Written outright before any read, with no label before its last use: so dead from there on.
    is_temporary: bool


def compact(ptx: str) -> str:
    declared = [name for line in re.findall(r"\.reg\b[^;]*", ptx) for name in _DECLARED.findall(line)]
    # A second function numbers its registers afresh, and hand-written PTX may declare any name.
    if len(declared) > len(set(declared)) or not all(name.endswith("<") for name in declared):
        return ptx
    ptx = "\n".join(" ".join(line.partition("//")[0].split()) for line in ptx.split("\n")).replace(", ", ",")
    names = dict(_new_names(_lifetimes(ptx)))
    return _REGISTER.sub(lambda found: names.get(found[0], found[0]), ptx)


def _lifetimes(ptx: str) -> dict[str, _Lifetime]:
    lives: dict[str, _Lifetime] = {}
    last_label = 0
    for index, statement in enumerate(_STATEMENT.finditer(ptx)):
        if statement["label"]:
            last_label = index
            continue
        operands = statement["operands"]
        read = _REGISTER.findall(operands, len(_DESTINATIONS.findall(operands)[0]))
        kept = _REGISTER.findall(_needing_own_names(statement))
        for register in _REGISTER.findall(statement[0]):
            life = lives.setdefault(register, _Lifetime(index, index, register not in read))
            life.last = index
            if life.first < last_label or register in kept:
                life.is_temporary = False
    return lives


def _needing_own_names(statement: re.Match[str]) -> str:
    """The part of a statement whose registers must not share their names."""
    guard, opcode, operands = statement.group("guard", "opcode", "operands")
    if opcode.startswith(("wgmma.", "tcgen05.")):
        # They go on using their vectors of registers after they have issued.
        return "".join(re.findall(r"\{[^}]*\}", operands))
    if opcode.startswith("bra"):
        # ptxas makes a jump table only of branches whose predicates are written once.
        return guard or ""
    # A guarded write keeps the old value in some threads.
    return _DESTINATIONS.findall(operands)[0] if guard else ""


def _new_names(lives: dict[str, _Lifetime]) -> Iterator[tuple[str, str]]:
    """Temporaries take the lowest free number of their type, and the others follow them."""
    counts: dict[str, int] = defaultdict(int)
    free: dict[str, list[int]] = defaultdict(list)
    taken: list[tuple[int, str, int]] = []
    for register, life in sorted(lives.items(), key=lambda item: not item[1].is_temporary):
        stem = register.rstrip("0123456789")
        while taken and taken[0][0] < life.first:
            _, freed_stem, number = heapq.heappop(taken)
            heapq.heappush(free[freed_stem], number)
        if life.is_temporary and free[stem]:
            number = heapq.heappop(free[stem])
        else:
            number = counts[stem]
            counts[stem] += 1
        heapq.heappush(taken, (life.last, stem, number))
        yield register, f"{stem}{number}"
