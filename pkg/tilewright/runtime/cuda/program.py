"""A list of launches, turned into the data that the C launcher runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.core.kernel import Launch
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.cuda import driver, map_encoding
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.library import Variant
from tilewright.runtime.slots import Slots

# Any launch may be captured, and graphs cannot hold a programmatic dependency before CUDA 12.3.
_FIRST_PDL_DRIVER = 12030


class Program:
    def __init__(self, device: Device, launches: Sequence[tuple[Variant, Launch]], slots: Slots) -> None:
        # cffi does not keep alive what a struct points to.
        self._held: list[Any] = []
        described = [self._describe(device, variant, launch) for variant, launch in launches]
        self.data = ffi.new(
            "tw_program*",
            {
                "device": device.handle,
                "primary_context": device.context,
                "launches": self._array("tw_launch[]", described),
                "launch_count": len(described),
                "spans": [layout.span if layout else (0, 0) for layout in slots.layouts],
                "slot_count": len(slots.layouts),
                "result_slot": slots.result,
                "in_place_slots": sum(1 << slot for slot in slots.in_place),
            },
        )

    def _array(self, c_type: str, items: object) -> Any:
        self._held.append(ffi.new(c_type, items))
        return self._held[-1]

    def _describe(self, device: Device, variant: Variant, launch: Launch) -> dict[str, Any]:
        constants, pointers, maps = launch.arguments.pack()
        assert len(constants) <= lib.TW_MAX_ARGUMENT_BYTES
        return {
            "kernel": variant.load(device),
            "blocks": launch.blocks,
            "threads": launch.kernel.threads,
            "cluster_blocks": launch.cluster_blocks,
            "shared_bytes": launch.kernel.shared_bytes,
            "pdl": launch.kernel.pdl and driver.version() >= _FIRST_PDL_DRIVER,
            "arguments": self._array("char[]", constants),
            "argument_bytes": len(constants),
            "pointers": self._array("tw_pointer[]", list(pointers.items())),
            "pointer_count": len(pointers),
            "maps": self._array(
                "tw_map[]", [map_encoding.describe(field, spec) for field, spec in maps.items()]
            ),
            "map_count": len(maps),
        }
