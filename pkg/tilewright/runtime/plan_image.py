"""A launch plan as the bytes that launcher.c reads, and the program that binds them to other sizes."""

from __future__ import annotations

import functools
import itertools
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.core.layout import Layout
from tilewright.core.sizes import Size
from tilewright.dtypes import DType
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.cuda import map_encoding
from tilewright.runtime.launch_plan import LaunchPlan, PlannedLaunch, Slot

# Where a table starts in the image, and how many items it has.
Table = tuple[int, int]
Path = tuple[int | str, ...]

# Each slot's shape and strides follow the tw_plan. Only Python reads them.
AXES_OFFSET: int = ffi.sizeof("tw_plan")


class PlanImage:
    """A tw_plan, followed by its tables. It holds offsets in place of pointers, so a copy is a plan too.

    Args:
        plan: The launches.
        kernels: The loaded kernel of each launch.
        pdl: Whether launches may overlap.
        repair_maps: Whether the driver's maps of small tensors must be repaired.
        header: The fields of the tw_plan that are no tables.
    """

    def __init__(
        self, plan: LaunchPlan, kernels: Sequence[Any], pdl: bool, repair_maps: bool, **header: Any
    ) -> None:
        self._bytes = bytearray(AXES_OFFSET)
        self._trace, self._repair_maps = plan.trace, repair_maps
        self._patches: list[tuple[int, int, bool, Size]] = []
        layouts = [slot.layout for slot in plan.slots if slot.layout]
        self._table("int64_t[]", [one for layout in layouts for one in (*layout.shape, *layout.strides)])
        slots = [
            {"begin": begin, "end": end, "written": written, "in_place": in_place, "interleaved": interleaved}
            for _, _, written, in_place, (begin, end), interleaved in plan.slots
        ]
        launches = [self._launch(*pair, pdl) for pair in zip(plan.launches, kernels, strict=True)]
        repeats = [{"count": count, "strides": strides} for count, strides in plan.repeats]
        header["launches"] = self._table("tw_launch[]", launches)
        header["slots"] = self._table("tw_slot[]", slots)
        header["repeats"] = self._table("tw_repeat[]", repeats)
        self._bytes[:AXES_OFFSET] = ffi.buffer(ffi.new("tw_plan*", header))

    def __bytes__(self) -> bytes:
        return bytes(self._bytes)

    def program(self) -> bytes | None:
        """A tw_program, unless the plan serves its own sizes only."""
        if not (trace := self._trace) or (steps := trace.program()) is None:
            return None
        patches = [
            (*place, operand) for *place, size in self._patches if (operand := trace.operand(size)) & 1
        ]
        counts = array("q", (len(trace.inputs), len(trace.steps), len(patches)))
        return b"".join((counts, steps, array("q", itertools.chain.from_iterable(patches))))

    def _launch(self, launch: PlannedLaunch, kernel: Any, pdl: bool) -> dict[str, Any]:
        assert len(launch.arguments) <= lib.TW_MAX_ARGUMENT_BYTES
        start = self._append(launch.arguments)
        for field, (code, size) in launch.sizes.items():
            self._patches.append((start + field, 8 if code == "q" else 4, code != "I", size))
        relocations = [{"field": field, "address": address} for field, address in launch.relocations.items()]
        return {
            "kernel": kernel,
            "blocks": launch.blocks,
            "threads": launch.threads,
            "cluster_blocks": launch.cluster_blocks,
            "shared_bytes": launch.shared_bytes,
            "pdl": pdl and launch.pdl,
            "arguments": (start, len(launch.arguments)),
            "relocations": self._table("tw_relocation[]", relocations),
            "maps": self._table(
                "tw_map[]",
                [map_encoding.describe(*entry, self._repair_maps) for entry in launch.maps.items()],
            ),
        }

    def _append(self, data: Any) -> int:
        start = len(self._bytes)
        self._bytes += data
        self._bytes += bytes(-len(data) % 8)
        return start

    def _table(self, c_type: str, items: list[Any]) -> Table:
        if not items:
            return 0, 0
        start = self._append(ffi.buffer(ffi.new(c_type, items)))
        for path, size in _sizes_in(items, ()) if self._trace else ():
            offset, nbytes, is_signed = _place(c_type, path)
            self._patches.append((start + offset, nbytes, is_signed, size))
        return start, len(items)


class SlotForm(NamedTuple):
    """What is the same of a slot at every size. An image has the rest."""

    name: str
    dtype: DType | None
    ndim: int
    written: bool
    in_place: bool
    interleaved: bool
    axes: struct.Struct  # finds its shape and strides in an image

    def layout_in(self, image: bytes) -> Layout | None:
        axes = self.axes.unpack_from(image)
        return Layout(self.dtype, axes[: self.ndim], axes[self.ndim :]) if self.dtype else None

    def slot_in(self, image: bytes) -> Slot:
        return Slot(
            self.name, self.layout_in(image), self.written, self.in_place, interleaved=self.interleaved
        )


def slot_forms(slots: Sequence[Slot]) -> tuple[SlotForm, ...]:
    kinds = (
        (name, layout and layout.dtype, len(layout.shape) if layout else 0, written, in_place, interleaved)
        for name, layout, written, in_place, _, interleaved in slots
    )
    return _shared_forms(*kinds)


@functools.lru_cache(maxsize=256)
def _shared_forms(*kinds: tuple[str, DType | None, int, bool, bool, bool]) -> tuple[SlotForm, ...]:
    offsets = itertools.accumulate((2 * 8 * ndim for _, _, ndim, *_ in kinds), initial=AXES_OFFSET)
    formats = (f"{offset}x{2 * ndim}q" for (_, _, ndim, *_), offset in zip(kinds, offsets, strict=False))
    return tuple(SlotForm(*kind, struct.Struct(axes)) for kind, axes in zip(kinds, formats, strict=True))


def _sizes_in(initializer: Any, path: Path) -> Iterator[tuple[Path, Size]]:
    """A struct is given as a dict or a NamedTuple, and an array as any other sequence."""
    if type(initializer) is dict:
        members: Any = initializer.items()
    else:
        members = zip(getattr(initializer, "_fields", itertools.count()), initializer, strict=False)
    for name, member in members:
        if (kind := type(member)) is Size:
            yield (*path, name), member
        elif kind is not int and issubclass(kind, _CONTAINERS):
            yield from _sizes_in(member, (*path, name))


_CONTAINERS = (dict, tuple, list)


@functools.lru_cache(maxsize=1024)
def _place(c_type: str, path: Path) -> tuple[int, int, bool]:
    """An integer's offset, its size, and whether it is signed."""
    kind = ffi.typeof(c_type)
    for name in path:
        kind = kind.item if isinstance(name, int) else dict(kind.fields)[name].type
    return ffi.offsetof(c_type, *path), ffi.sizeof(kind), int(ffi.cast(kind, -1)) < 0
