"""What an op makes of its arguments: the layout of its result, and the problems that compute it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.kernel import Problem, Workspace
from tilewright.core.layout import Layout
from tilewright.dtypes import DType
from tilewright.errors import ShapeError


class Operand(NamedTuple):
    name: str
    slot: int
    layout: Layout


class Output(NamedTuple):
    """Where the result goes. `given` is the layout of the caller's `out`, if there is one."""

    slot: int
    given: Layout | None

    def holding(self, dtype: DType, shape: Sequence[int]) -> Operand:
        layout = self.given or Layout.dense(dtype, shape)
        if (layout.dtype, layout.shape) != (dtype, tuple(shape)):
            raise ShapeError(f"out is {layout.dtype} {layout.shape}; the result is {dtype} {tuple(shape)}")
        if layout.may_overlap_itself():
            raise ShapeError(
                f"out has strides {layout.strides}, so its elements may overlap; each needs its own"
            )
        return Operand("out", self.slot, layout)

    def scratch(self) -> Workspace:
        """For an op with one result: room for what one of its problems hands to the next."""
        return Workspace(self.slot + 1)


class Lowering(NamedTuple):
    result: Layout
    problems: Sequence[Problem]  # in launch order; none if the result is empty
    scratch_bytes: int = 0  # what the op took of Output.scratch; the kernels' own workspace follows it
    elementwise: bool = False  # so `out` may be the very same view as an operand
    # Dense arrays in the slots after the result. The call allocates them, and returns a tuple.
    further_results: tuple[Layout, ...] = ()
