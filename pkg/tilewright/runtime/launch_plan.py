"""A launch plan: all that a call needs except its addresses, as plain data. Making one takes no driver.

Where a plan has a trace, any of its integers may be a Size, which says how other sizes would change it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tilewright.core import map_rules
from tilewright.core.arguments import Address, MapSpec
from tilewright.core.call import Call
from tilewright.core.kernel import Launch, Problem, Workspace
from tilewright.core.layout import Layout
from tilewright.core.lowering import Lowering
from tilewright.core.sizes import Size, Trace, pin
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
    in_place: bool  # but two slots with this flag may be the very same view
    span: tuple[int, int] = (0, 0)  # its layout's
    interleaved: bool = False  # and two with this one may overlap, if their addresses differ


class PlannedLaunch(NamedTuple):
    cubin: str  # the variant's name
    blocks: int
    threads: int
    cluster_blocks: int
    shared_bytes: int
    pdl: bool
    arguments: bytes  # the kernel's struct, with the constants in place
    relocations: dict[int, Address]  # by their offsets in it, the pointers to fill in
    maps: dict[int, MapSpec]  # the tensor maps to encode
    sizes: dict[int, tuple[str, Size]]  # and the integers that depend on the sizes


class LaunchPlan(NamedTuple):
    slots: list[Slot]  # the operands, the results, and last the workspace if it has any bytes
    launches: list[PlannedLaunch]
    workspace_bytes: int
    repeats: list[tuple[int, list[int]]]  # batch axes that the launcher walks: a size, and each slot's step
    trace: Trace | None = None  # which other sizes it serves

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(launch.cubin for launch in self.launches) * math.prod(times for times, _ in self.repeats)


def library_for(call: Call) -> library.Library:
    return call.config.library if isinstance(call.config, library.Variant) else library.shipped()


def make_plan(call: Call, gpu: Gpu, trace: Trace | None = None) -> LaunchPlan:
    """`trace` is that of the Sizes in the call, if it has any."""
    plan, picks = trace.record(_choose, call, gpu) if trace else _choose(call, gpu)
    # Nothing below shapes the plan, so it may learn what it likes of the sizes.
    for problem, variant in picks:
        for observer in OBSERVERS:
            observer(problem, call)
        if not isinstance(call.config, library.Variant) and variant.kernel.slow_path(problem):
            choice = selection.Choice(variant, selection.Price.of(variant.kernel, problem, gpu, None))
            slow_paths.warn(call, problem, gpu, choice, _candidates(call, gpu))
    return plan._replace(trace=trace)


def _candidates(call: Call, gpu: Gpu) -> Collection[library.Variant]:
    source = library_for(call)
    variants = source.variants(source.arch_for(gpu))
    return [call.config] if isinstance(call.config, library.Variant) else variants.values()


def _choose(call: Call, gpu: Gpu) -> tuple[LaunchPlan, list[tuple[Problem, library.Variant]]]:
    lowering = call.lower()
    slots, candidates = slots_of(call, lowering), _candidates(call, gpu)
    picks = [(one, selection.pick(one, gpu, candidates, call.constraints)) for one in lowering.problems]
    workspace = Workspace(slot=len(slots))
    workspace.reserve(lowering.scratch_bytes)
    launches = [
        _planned(launch)
        for problem, variant in picks
        for launch in variant.kernel.launches(problem, gpu, workspace)
    ]
    if nbytes := workspace.nbytes:
        slots.append(Slot("workspace", Layout.dense(UINT8, [nbytes]), True, False, (0, nbytes)))
    every_slot = range(len(slots))
    repeats = [(times, [steps.get(slot, 0) for slot in every_slot]) for times, steps in lowering.repeats]
    return LaunchPlan(slots, launches, nbytes, repeats), picks


def plan_for_range(call: Call, gpu: Gpu, axes: Sequence[int]) -> LaunchPlan:
    """The same launches as make_plan's, with a trace if the op allows one. See Call.traced for `axes`."""
    # An observer is to see every size.
    if axes and not OBSERVERS and (traced := call.traced(axes)):
        # Planning again raises a wrong call's error with plain numbers, and serves code that needs real ints.
        with contextlib.suppress(Exception):
            return make_plan(traced[0], gpu, traced[1])
    return make_plan(call, gpu)


def _planned(launch: Launch) -> PlannedLaunch:
    kernel, arguments, blocks, cluster_blocks = launch
    packed = arguments.pack()
    for spec in packed.maps.values():
        # Only its address, extents, strides and box reach the launcher as they are.
        pin(map_rules.checked(spec).element_bytes, *spec[MapSpec._fields.index("box") + 1 :])
    grid = blocks, kernel.threads, cluster_blocks, kernel.shared_bytes
    return PlannedLaunch(kernel.name, *grid, kernel.pdl, *packed)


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
        span = layout.span if layout else (0, 0)
        slots.append(Slot(name, layout, written, in_place, span, name in op.interleaved))
    return slots


def require_disjoint(slots: list[Slot], addresses: list[int]) -> None:
    """Exact, where the launcher only compares spans."""
    from tilewright.runtime.arrays.ndarrays import share_memory

    placed = [(slot, slot.layout, at) for slot, at in zip(slots, addresses, strict=False) if slot.layout]
    for mine, layout, here in reversed(placed):
        for other, other_layout, there in placed:
            if not mine.written or mine is other or (mine.in_place and other.in_place and here == there):
                continue
            if mine.interleaved and other.interleaved and here != there:
                continue
            if share_memory(layout, other_layout, there - here):
                raise ShapeError(f"{mine.name} overlaps {other.name}; it needs memory of its own")
