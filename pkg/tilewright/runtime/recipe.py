"""All that one signature needs on one device: its kernels, their arguments and its workspace."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.dtypes import UINT8
from tilewright.errors import ShapeError
from tilewright.runtime import driver, library, selection
from tilewright.runtime._launcher import lib
from tilewright.runtime.device import Device
from tilewright.runtime.kernel import Launch, Workspace
from tilewright.runtime.layout import Layout
from tilewright.runtime.library import Variant
from tilewright.runtime.program import Program

if TYPE_CHECKING:
    from tilewright.runtime.op import Call


class Recipe:
    def __init__(self, call: Call, device: Device) -> None:
        self.call, self.device = call, device
        statement = call.state()
        self.result, self._elementwise = statement.result, statement.elementwise

        if isinstance(call.config, Variant):
            available, candidates = call.config.library.variants_on(device), [call.config]
        else:
            available = library.shipped().variants_on(device)
            candidates = list(available.values())

        workspace = Workspace(slot=len(call.operands) + 1)
        self.launches: list[tuple[Variant, Launch]] = []
        for problem in statement.problems:
            best = selection.rank(problem, device.gpu, candidates, call.constraints)[0]
            for launch in best.variant.kernel.launches(problem, device.gpu, workspace):
                self.launches.append((available[launch.kernel.name], launch))
        self.workspace_bytes = workspace.nbytes

    @property
    def _slots(self) -> Sequence[tuple[str, Layout | None]]:
        scratch = [("workspace", Layout.dense(UINT8, [self.workspace_bytes]))] if self.workspace_bytes else []
        return [*zip(self.call.op.operands, self.call.operands, strict=True), ("out", self.result), *scratch]

    @functools.cached_property
    def program(self) -> Program:
        spans = [layout.span if layout else (0, 0) for _, layout in self._slots]
        return Program(self.device, self.launches, spans, first_written_slot=len(self.call.operands))

    def recover(self, status: int, addresses: bytes, stream: int) -> None:
        """Explains why the launcher stopped, or launches after all if arrays only seemed to overlap."""
        if status == lib.TW_MAY_OVERLAP:
            self._require_disjoint(struct.unpack(f"{len(addresses) // 8}Q", addresses))
            status = lib.tw_run(self.program.data, addresses, stream, True)
        if status == lib.TW_STREAM_ON_OTHER_DEVICE:
            raise ShapeError(
                f"stream {stream:#x} is not on device {self.device.ordinal}, where the arrays are"
            )
        driver.check(status, f"launching {', '.join(launch.kernel.name for _, launch in self.launches)}")

    def _require_disjoint(self, addresses: Sequence[int]) -> None:
        from tilewright.runtime.ndarrays import share_memory

        placed = zip(self._slots, addresses, strict=False)
        arrays = [(name, (address, layout)) for (name, layout), address in placed if layout]
        for index, (written, mine) in enumerate(arrays):
            if written not in ("out", "workspace"):
                continue
            for other, theirs in arrays[:index]:
                in_place = self._elementwise and mine[0] == theirs[0] and mine[1].serves_as(theirs[1])
                if not in_place and share_memory(mine, theirs):
                    raise ShapeError(f"{written} overlaps {other}; it needs memory of its own")
