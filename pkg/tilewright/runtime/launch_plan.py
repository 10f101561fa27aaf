"""A launch plan: all that a call needs except its addresses, as plain data. Making one takes no driver."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.core import map_rules
from tilewright.core.arguments import Address, MapSpec
from tilewright.core.call import Call
from tilewright.core.kernel import Problem, Workspace
from tilewright.core.layout import Layout
from tilewright.core.lowering import Lowering
from tilewright.dtypes import UINT8
from tilewright.errors import ShapeError
from tilewright.hardware import Gpu
from tilewright.runtime import library, selection, slow_paths

# Each is shown the problems of every new plan. A repeat call makes no plan, so they cost it nothing.
OBSERVERS: list[Callable[[Problem, Call], None]] = []


class Slot(NamedTuple):
    """An array whose address each launch supplies. One that is written may overlap no other."""

    name: str
    layout: Layout | None  # None for an operand that is left out
    written: bool
    in_place: bool = False  # but two slots with this flag may be the very same view


class PlannedLaunch(NamedTuple):
    cubin: str  # the variant's name
    blocks: int
    threads: int
    cluster_blocks: int
    shared_bytes: int
    pdl: bool
    arguments: bytes  # the kernel's struct, with the constants in place
    relocations: dict[int, Address]  # by their offsets in it, the pointers to fill in
    maps: dict[int, MapSpec]  # and the tensor maps to encode


class LaunchPlan(NamedTuple):
    slots: list[Slot]  # the operands, the results, and last the workspace if it has any bytes
    launches: list[PlannedLaunch]
    workspace_bytes: int

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(launch.cubin for launch in self.launches)


def library_for(call: Call) -> library.Library:
    return call.config.library if isinstance(call.config, library.Variant) else library.shipped()


def make_plan(call: Call, gpu: Gpu) -> LaunchPlan:
    lowering, source = call.lower(), library_for(call)
    slots = slots_of(call, lowering)
    variants = source.variants(source.arch_for(gpu))
    candidates = [call.config] if isinstance(call.config, library.Variant) else variants.values()
    workspace = Workspace(slot=len(slots))
    workspace.reserve(lowering.scratch_bytes)
    launches = []
    for problem in lowering.problems:
        choice = selection.rank(problem, gpu, candidates, call.constraints)[0]
        best = choice.variant
        for kernel, arguments, blocks, cluster_blocks in best.kernel.launches(problem, gpu, workspace):
            grid = blocks, kernel.threads, cluster_blocks, kernel.shared_bytes
            launches.append(PlannedLaunch(kernel.name, *grid, kernel.pdl, *arguments.pack()))
            for spec in launches[-1].maps.values():
                map_rules.checked(spec)
        for observer in OBSERVERS:
            observer(problem, call)
        if not isinstance(call.config, library.Variant):
            slow_paths.warn(call, problem, gpu, choice, candidates)
    if workspace.nbytes:
        slots.append(Slot("workspace", Layout.dense(UINT8, [workspace.nbytes]), written=True))
    return LaunchPlan(slots, launches, workspace.nbytes)


def observe(call: Call) -> None:
    """Shows the observers a call that will get no plan, because its arrays have no memory."""
    for problem in call.lower().problems:
        for observer in OBSERVERS:
            observer(problem, call)


def slots_of(call: Call, lowering: Lowering) -> list[Slot]:
    """The operands and the results."""
    op, results = call.op, [call.out, *lowering.results[1:]] if call.out else lowering.results
    same_view = results[0]._replace(alignment=1) if results else None
    names, slots = iter((*op.operands, *op.result_names(call.options))), []
    for index, layout in enumerate((*call.operands, *results)):
        name = next(names, "a further result")  # an op with no rule need not name them
        replaced = same_view if lowering.elementwise or name in op.replaces else None
        written = name in op.mutates or index >= len(op.operands)
        if written and layout and layout.may_overlap_itself():
            raise ShapeError(
                f"{name} has strides {layout.strides}, so its elements may overlap; each needs its own"
            )
        in_place = name == "out" if written else bool(replaced and layout and layout.serves_as(replaced))
        slots.append(Slot(name, layout, written, in_place))
    return slots


def require_disjoint(slots: list[Slot], addresses: list[int]) -> None:
    """Exact, where the launcher only compares spans."""
    from tilewright.runtime.arrays.ndarrays import share_memory

    placed = [(slot, slot.layout, at) for slot, at in zip(slots, addresses, strict=False) if slot.layout]
    for mine, layout, here in reversed(placed):
        for other, other_layout, there in placed:
            if not mine.written or mine is other or (mine.in_place and other.in_place and here == there):
                continue
            if share_memory(layout, other_layout, there - here):
                raise ShapeError(f"{mine.name} overlaps {other.name}; it needs memory of its own")
