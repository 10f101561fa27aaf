"""What ptxas accepts without an error, but costs speed, hangs or corrupts results."""

from __future__ import annotations

import re
from collections.abc import Iterator

from generator.compile import sass
from generator.compile.compiled import Compiled
from generator.compile.toolchain import CUBIN

WARPGROUP_THREADS = 128

# The accumulator registers of each group of wgmma in flight, oldest first; the last group is still open.
InFlight = tuple[frozenset[int], ...]
_MOST_GROUPS_TRACKED = 4


def failures(compiled: Compiled) -> Iterator[str]:
    yield from diagnostics(compiled.log)
    if b"__cuda_syscall" in (compiled.folder / CUBIN).read_bytes():
        yield "an instruction that this architecture lacks became a __cuda_syscall call"
    if ".minnctapersm" not in compiled.ptx:
        yield "it needs __launch_bounds__(threads, blocks), or ptxas guesses its register budget"
    yield from register_budget(compiled.ptx, compiled.kernel.threads, compiled.registers)
    if "wgmma" in compiled.ptx:
        yield from accumulators_in_flight(compiled.code)
    if "tcgen05" in compiled.ptx:
        yield from tensor_memory(compiled.ptx, compiled.code)


def diagnostics(log: str) -> Iterator[str]:
    for line in log.splitlines():
        # Lost performance is a mere `info`: setmaxnreg dropped, wgmma serialised, a fence inserted.
        if re.search(r"C75\d\d|warning|Performance Loss", line):
            yield line.strip()
        for nbytes, what in re.findall(r"(\d+) bytes (stack frame|spill stores|spill loads)", line):
            if int(nbytes):
                yield f"{nbytes} bytes of {what}"


def register_budget(ptx: str, threads: int, registers: int) -> Iterator[str]:
    """One warpgroup shrinks to each size, and the others grow. Asking for more than they began with hangs."""
    shrunk, grown = (
        {int(n) for n in re.findall(rf"setmaxnreg\.{way}\S*\s+(\d+)", ptx)} for way in ("dec", "inc")
    )
    if grown:
        warpgroups = threads // WARPGROUP_THREADS
        wanted = sum(shrunk) + max(grown) * (warpgroups - len(shrunk))
        pooled = -(-registers // 8) * 8 * warpgroups
        if wanted > pooled:
            yield f"setmaxnreg asks for {wanted} registers over {warpgroups} warpgroups, which have {pooled}"


def tensor_memory(ptx: str, code: list[sass.Instruction]) -> Iterator[str]:
    if "tcgen05.alloc" in ptx and "tcgen05.dealloc" not in ptx:
        yield "it never frees its tensor memory"
    # Unless ptxas can prove that a single lane issues an MMA, it wraps each in a loop over the active lanes.
    loops = (code[one.target : index] for index, one in enumerate(code) if one.opcode == "BRA.U.ANY")
    if any(instruction.is_mma for loop in loops for instruction in loop):
        yield "a tcgen05.mma became a loop over lanes: choose its thread with elect.sync"


def accumulators_in_flight(code: list[sass.Instruction]) -> Iterator[str]:
    """Follows every path, and reports an ordinary instruction that names a register of a pending wgmma."""
    pending: list[tuple[int, InFlight]] = [(0, (frozenset(),))]
    seen = set(pending)
    while pending:
        index, groups = pending.pop()
        instruction = code[index]
        if "GMMA" in instruction.opcode:
            groups = (*groups[:-1], groups[-1] | _accumulator(instruction))
            if "gsb" in instruction.operands:
                groups = _commit(groups)
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            allowed = int(instruction.operands.rpartition(",")[2], 16)
            groups = groups[-1 - allowed :]
        elif any(group & _registers(instruction) for group in groups if group):
            yield f"`{instruction}` touches an accumulator before its wgmma is awaited"
            return
        for state in ((successor, groups) for successor in sass.successors(code, index)):
            if state not in seen:
                seen.add(state)
                pending.append(state)


def _commit(groups: InFlight) -> InFlight:
    if len(groups) >= _MOST_GROUPS_TRACKED:
        groups = (groups[0] | groups[1], *groups[2:])
    return (*groups, frozenset())


def _accumulator(wgmma: sass.Instruction) -> frozenset[int]:
    """`HGMMA.64x256x16.F32 R24, ...` writes 128 registers from R24 on."""
    shape = re.search(r"\.64x(\d+)x\d+\.(\w+)", wgmma.opcode)
    first = re.match(r"R(\d+)", wgmma.operands)
    if not (shape and first):
        return frozenset()
    count = int(shape[1]) // (4 if shape[2] == "F16" else 2)
    return frozenset(range(int(first[1]), int(first[1]) + count))


def _registers(instruction: sass.Instruction) -> set[int]:
    return {int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)}
