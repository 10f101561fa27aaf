"""Binds a launch plan to a device and a framework once, and to the arrays' addresses at each call."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.errors import ShapeError
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime._repeat import resize
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.frameworks import Framework, framework_of
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import driver, map_encoding, streams
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.launch_plan import LaunchPlan, require_disjoint
from tilewright.runtime.library import Variant
from tilewright.runtime.plan_image import PlanImage, SlotForm, slot_forms

# Any launch may be captured, and graphs cannot hold a programmatic dependency before CUDA 12.3.
FIRST_PDL_DRIVER = 12030
_NEVER = (1 << 64) - 1
_TW_RUN = ffi.addressof(lib, "tw_run")
pack_address = struct.Struct("Q").pack


@functools.cache
def pdl_is_on() -> bool:
    """Whether a kernel may begin while the one before it ends. A bound plan holds the answer."""
    setting = os.environ.get("TILEWRIGHT_PDL") or "1"
    if setting not in ("0", "1"):
        raise ShapeError(
            f"TILEWRIGHT_PDL is {setting!r}; it must be 0, to turn overlapped launches off, or 1"
        )
    return setting == "1" and driver.version() >= FIRST_PDL_DRIVER


class BoundPlan:
    """Its kernels are loaded, and it knows who allocates the results and which arrays to keep alive.

    Thousands are cached, so it keeps the plan as bytes, which the garbage collector need not look into.

    Attributes:
        image: The plan as the launcher reads it.
        program: What binds the image to other sizes, if it serves any.
    """

    __slots__ = (
        "_framework",
        "_kernels",
        "_lends_from",
        "_made_slots",
        "_slots",
        "_to_allocate",
        "_workspace_bytes",
        "device",
        "image",
        "program",
    )

    def __init__(
        self,
        plan: LaunchPlan,
        variants: Mapping[str, Variant],
        device: Device,
        arrays: tuple[Any, ...],
        views: Iterable[Tensor | None],
    ) -> None:
        self.device = device
        self._framework = framework = framework_of(arrays)
        self._lends_from = _lowest_unknown_stream(framework, zip(arrays, views, strict=True))
        self._kernels = ", ".join(dict.fromkeys(launch.cubin for launch in plan.launches))
        self._slots = slot_forms(plan.slots)
        self._made_slots = self._slots[len(arrays) :]

        image = PlanImage(
            plan,
            [device.load(variants[launch.cubin]) for launch in plan.launches],
            pdl_is_on(),
            map_encoding.needs_repair(device),
            run=_TW_RUN,
            # With nothing to allocate, on a stream under this handle, repeat.c launches by itself.
            streams_below=0 if self._made_slots else self._lends_from,
            torch_writes=sum(
                1 << slot
                for slot, array in enumerate(arrays)
                if plan.slots[slot].written and foreign.is_torch(array)
            ),
            device=device.handle,
            primary_context=device.context,
        )
        self.program = image.program()
        self._take(bytes(image))

    def _take(self, image: bytes) -> None:
        self.image, self._workspace_bytes = image, 0
        self._to_allocate: tuple[Any, ...] = ()
        for form in self._made_slots:
            if form.name == "workspace":
                self._workspace_bytes, _ = form.axes.unpack_from(image)
            else:
                self._to_allocate += (form.layout_in(image),)

    def resized(self, axes: bytes) -> BoundPlan | None:
        """For arrays of the same kinds with these shapes and strides, if planning would go the same way."""
        if not self.program or not (image := resize(self.image, self.program, axes)):
            return None
        twin = object.__new__(BoundPlan)
        twin.device, twin._framework, twin._lends_from = self.device, self._framework, self._lends_from
        twin._kernels, twin._slots, twin._made_slots = self._kernels, self._slots, self._made_slots
        twin.program = None
        twin._take(image)
        return twin

    def run(
        self, arrays: object, addresses: bytes, out: Any, workspace: Any, asked: int | None, current: int
    ) -> Any:
        """Gives the one result, a tuple of several, or None. `current` is the framework's current stream."""
        stream, chosen = (current, None) if asked is None or asked == current else (asked, asked)
        results: tuple[Any, ...] = () if out is None else (out,)
        for layout in self._to_allocate:
            array, address = self._framework.empty(layout, self.device, chosen)
            results += (array,)
            addresses += pack_address(address)
        try:
            if not self._workspace_bytes:
                self._launch(addresses, stream)
            elif workspace is None:
                with self._framework.workspace(self._workspace_bytes, self.device, chosen) as address:
                    self._launch(addresses + pack_address(address), stream)
            else:
                self._launch_with(workspace, addresses, stream)
        finally:
            if stream >= self._lends_from:
                self.device.resources.lend((arrays, results), stream)
        return results[0] if len(results) == 1 else results or None

    def _launch(self, addresses: bytes, stream: int) -> None:
        if status := lib.tw_run(self.image, addresses, stream, False):
            self.recover(status, addresses, stream)

    def recover(self, status: int, addresses: bytes, stream: int) -> None:
        """Explains why the launcher stopped, or launches after all if arrays only seemed to overlap."""
        if status == lib.TW_MAY_OVERLAP:
            _require_disjoint(self._slots, self.image, addresses)
            status = lib.tw_run(self.image, addresses, stream, True)
        if status == lib.TW_STREAM_ON_OTHER_DEVICE:
            raise streams.on_other_device(stream, self.device)
        if status:
            driver.check(status, f"launching {self._kernels}")

    def _launch_with(self, workspace: Any, addresses: bytes, stream: int) -> None:
        ordinal, nbytes = self.device.ordinal, self._workspace_bytes
        if foreign.locate("workspace", workspace) != ordinal:
            raise ShapeError(f"workspace must be on device {ordinal}, where the plan runs")
        view = foreign.borrow("workspace", workspace, ordinal, stream)
        layout = view._layout
        usable = layout.is_dense and layout.alignment == WIDEST_ALIGNMENT and not view._read_only
        if not usable or layout.span[1] < nbytes:
            raise ShapeError(
                f"workspace is {layout}; it must be {nbytes} or more contiguous, writable bytes, "
                f"aligned to {WIDEST_ALIGNMENT}"
            )
        is_lent = stream >= _lowest_unknown_stream(self._framework, [(workspace, view)])
        try:
            self._launch(addresses + pack_address(view._address), stream)
        finally:
            if is_lent:
                self.device.resources.lend(view, stream)


@functools.lru_cache(maxsize=1024)
def _require_disjoint(forms: tuple[SlotForm, ...], image: bytes, addresses: bytes) -> None:
    """Remembered, since columns of one array, such as a layer's q and k, come here at every call."""
    require_disjoint([form.slot_in(image) for form in forms], memoryview(addresses).cast("Q").tolist())


def _lowest_unknown_stream(framework: Framework, arrays: Iterable[tuple[Any, Tensor | None]]) -> int:
    """From which stream handle on an allocator could reuse an array that a queued launch still needs.

    A framework orders its own arrays, by its own rules. Ours are freed on the legacy stream, and nothing is
    known of anyone else's.
    """
    others = [view for array, view in arrays if view is not None and not framework.owns(array)]
    return min((streams.LEGACY + 1 if view._is_ours else 0 for view in others), default=_NEVER)
