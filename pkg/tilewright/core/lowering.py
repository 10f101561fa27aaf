"""Lowering: from the layouts of a call's arrays to the problems that kernels take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.core.kernel import Problem, Workspace
from tilewright.core.layout import Layout
from tilewright.dtypes import DType
from tilewright.errors import ShapeError

# Far more than any GPU has.
MAX_TEBIBYTES = 16


class Operand(NamedTuple):
    name: str
    slot: int  # its place among a launch's addresses: the operands, then the results, then the workspace
    layout: Layout


class Result(NamedTuple):
    """An array that an op makes. Its sizes may be symbolic, as torch's are while it compiles."""

    dtype: DType
    shape: tuple[int, ...]
    order: Sequence[int] | None = None  # its axes in memory, outermost first; None is row-major


def require_storable(name: str, layout: Layout) -> None:
    """Before any work that grows with the size, such as cutting a problem into launches."""
    if layout.size * layout.dtype.size > MAX_TEBIBYTES << 40:
        raise ShapeError(
            f"{name} would be {layout.dtype} {layout.shape}; an array holds at most {MAX_TEBIBYTES} TiB"
        )


class Output:
    """Where a lowering puts its results. `given` is the layout of the caller's `out`, if there is one."""

    def __init__(self, slot: int, given: Layout | None, names: list[str], rule: Callable[[], list[Result]]):
        self.slot, self.given, self._names, self._rule = slot, given, names, rule
        self._scratch = Workspace(slot + len(names))

    @functools.cached_property
    def results(self) -> list[Operand]:
        """By the op's rule, which takes the operands to be valid: check them first."""
        return [self.holding(*result, index) for index, result in enumerate(self._rule())]

    def holding(
        self, dtype: DType, shape: Sequence[int], order: Sequence[int] | None = None, index: int = 0
    ) -> Operand:
        layout = (index == 0 and self.given) or Layout.dense(dtype, shape, order)
        if (layout.dtype, layout.shape) != (dtype, tuple(shape)):
            raise ShapeError(f"out is {layout.dtype} {layout.shape}; the result is {dtype} {tuple(shape)}")
        require_storable(self._names[index], layout)
        return Operand(self._names[index], self.slot + index, layout)

    def scratch(self) -> Workspace:
        """Room for what one problem hands to the next. The kernels' own workspace follows it."""
        return self._scratch


class Lowering:
    """The problems are in launch order. `elementwise` lets `out` be the very same view as any operand."""

    def __init__(
        self,
        results: Layout | list[Layout],
        problems: Sequence[Problem],
        scratch_bytes: int = 0,
        elementwise: bool = False,
    ) -> None:
        self.results = [results] if isinstance(results, Layout) else results
        self.problems, self.scratch_bytes, self.elementwise = problems, scratch_bytes, elementwise
