"""Lowering: from the layouts of a call's arrays to the problems that kernels take."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.core.kernel import Problem, Workspace
from tilewright.core.layout import Layout, alignment_of
from tilewright.dtypes import DType
from tilewright.errors import ShapeError, UnsupportedError

# Each takes the host some microseconds, so this many take a good part of a second.
MAX_REPEATS = 1 << 16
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


class Repeat(NamedTuple):
    """A batch axis that the launcher walks, since the kernels have no index left for it."""

    times: int
    byte_strides: dict[int, int]  # by slot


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
        self.repeats: list[Repeat] = []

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

    def repeating(
        self, axes: Sequence[tuple[int, Sequence[int]]], operands: Sequence[Operand | None]
    ) -> list[Any]:
        """Has all the call's launches made again at each point of these axes, so that they are planned once.

        An axis is a size, and each operand's stride along it. Gives the operands with the alignment that they
        have at every point.
        """
        if (points := math.prod(size for size, _ in axes)) > MAX_REPEATS:
            raise UnsupportedError(
                f"the batch axes do not merge, and would take {points} launches; the limit is {MAX_REPEATS}: "
                "make the arrays contiguous"
            )
        aligned = list(operands)
        for size, strides in axes:
            self.repeats.append(repeat := Repeat(size, {}))
            for index, (one, stride) in enumerate(zip(aligned, strides, strict=True)):
                if one:
                    step = repeat.byte_strides[one.slot] = stride * one.layout.dtype.size
                    layout = one.layout._replace(alignment=alignment_of(one.layout.alignment, step))
                    aligned[index] = one._replace(layout=layout)
        return aligned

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
        repeats: Sequence[Repeat] = (),
    ) -> None:
        self.results = [results] if isinstance(results, Layout) else results
        self.problems, self.scratch_bytes, self.elementwise = problems, scratch_bytes, elementwise
        self.repeats = repeats
