"""The arrays of one call, and the rule that those it writes overlap no other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilewright.core.layout import Layout
from tilewright.core.lowering import Lowering
from tilewright.dtypes import UINT8
from tilewright.errors import ShapeError

if TYPE_CHECKING:
    from tilewright.core.call import Call


class Slots(NamedTuple):
    """The operands, then the results, then the workspace if there is one."""

    names: tuple[str, ...]
    layouts: tuple[Layout | None, ...]
    result: int
    in_place: frozenset[int]  # the operands that the result may replace, element for element

    @classmethod
    def of(cls, call: Call, lowering: Lowering, workspace_bytes: int = 0) -> Slots:
        names, layouts = (*call.op.operands, "out"), (*call.operands, lowering.result)
        for layout in lowering.further_results:
            names, layouts = (*names, "a further result"), (*layouts, layout)
        if workspace_bytes:
            names, layouts = (*names, "workspace"), (*layouts, Layout.dense(UINT8, [workspace_bytes]))
        in_place = frozenset(
            slot
            for slot, layout in enumerate(call.operands)
            if lowering.elementwise and layout and layout.serves_as(lowering.result._replace(alignment=1))
        )
        return cls(names, layouts, len(call.operands), in_place)

    def require_disjoint(self, addresses: Sequence[int]) -> None:
        from tilewright.runtime.arrays.ndarrays import share_memory

        for written in range(self.result, len(self.layouts)):
            for other in range(written):
                mine, theirs = self.layouts[written], self.layouts[other]
                distance = addresses[other] - addresses[written]
                if written == self.result and other in self.in_place and distance == 0:
                    continue
                if mine and theirs and share_memory(mine, theirs, distance):
                    raise ShapeError(
                        f"{self.names[written]} overlaps {self.names[other]}; it needs memory of its own"
                    )
