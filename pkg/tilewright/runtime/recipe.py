"""All that one signature needs on one device: its kernels, their arguments and its workspace."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from tilewright.core.kernel import Launch, Problem, Workspace
from tilewright.errors import ShapeError
from tilewright.runtime import library, selection
from tilewright.runtime._launcher import lib
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.cuda.program import Program
from tilewright.runtime.library import Variant
from tilewright.runtime.slots import Slots

if TYPE_CHECKING:
    from tilewright.core.call import Call

# Each is shown the problems of every new recipe. A repeat call makes no recipe, so they cost it nothing.
OBSERVERS: list[Callable[[Problem, Call], None]] = []


class Recipe:
    def __init__(self, call: Call, device: Device) -> None:
        self.call, self.device = call, device
        lowering = call.lower()
        self.result, self.further_results = lowering.result, lowering.further_results

        if isinstance(call.config, Variant):
            available, candidates = call.config.library.variants_on(device), [call.config]
        else:
            available = library.shipped().variants_on(device)
            candidates = list(available.values())

        workspace = Workspace(slot=len(call.operands) + 1 + len(self.further_results))
        self.launches: list[tuple[Variant, Launch]] = []
        workspace.reserve(lowering.scratch_bytes)
        for problem in lowering.problems:
            best = selection.rank(problem, device.gpu, candidates, call.constraints)[0]
            for launch in best.variant.kernel.launches(problem, device.gpu, workspace):
                self.launches.append((available[launch.kernel.name], launch))
        self.workspace_bytes = workspace.nbytes
        self._slots = Slots.of(call, lowering, workspace.nbytes)
        for observe in OBSERVERS:
            for problem in lowering.problems:
                observe(problem, call)

    @functools.cached_property
    def program(self) -> Program:
        return Program(self.device, self.launches, self._slots)

    def launch(self, addresses: bytes, stream: int) -> None:
        if status := lib.tw_run(self.program.data, addresses, stream, False):
            self.recover(status, addresses, stream)

    def recover(self, status: int, addresses: bytes, stream: int) -> None:
        """Explains why the launcher stopped, or launches after all if arrays only seemed to overlap."""
        if status == lib.TW_MAY_OVERLAP:
            self._slots.require_disjoint(struct.unpack(f"{len(addresses) // 8}Q", addresses))
            status = lib.tw_run(self.program.data, addresses, stream, True)
        if status == lib.TW_STREAM_ON_OTHER_DEVICE:
            raise ShapeError(
                f"stream {stream:#x} is not on device {self.device.ordinal}, where the arrays are"
            )
        if status:
            names = dict.fromkeys(launch.kernel.name for _, launch in self.launches)
            driver.check(status, f"launching {', '.join(names)}")
