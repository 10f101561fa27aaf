"""An op's sample calls (workload rows, and cases of one variant) and the right answer to them.

`explain`, `check`, the tuner, the benchmarks and the tests all reach an op through its Samples, so a new op
joins them by defining them. No op ever computes its result with them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.core.call import Call
from tilewright.core.row import Row
from tilewright.hardware import Gpu

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

# A block of a result: one slice for each axis.
Window = tuple[slice, ...]


class Expected(NamedTuple):
    values: Array  # float64
    tolerance: Array | float  # how far a right kernel may be from them before its final rounding


class Samples(NamedTuple):
    row: type[Row]
    # (kernel, gpu): small calls around the edges of that variant; it may refuse some of them
    cases: Callable[[Any, Gpu], Iterator[Call]]
    # (call, operands as tw.Tensors, window): the right values of the op's first output. Its outputs are its
    # results, and then the operands that it mutates. It downloads only what the window needs.
    reference: Callable[[Call, tuple[Any, ...], Window], Expected]
    # (call, a NumPy generator): by name, the values of operands that random ones would not suit, such as ids
    chosen_operands: Callable[[Call, Any], Mapping[str, Array]] = lambda call, random: {}
    # As `reference`, for the other outputs. The window applies to their first axes, and is the whole of them
    # if the op mutates an operand.
    further_references: Callable[[Call, tuple[Any, ...], Window], list[Expected]] | None = None
    # False where there is nothing to tune, so that rows serve only the tests.
    in_workloads: bool = True
    # (call): the operands that are views of others and start where those do, each with the other's name
    views: Callable[[Call], Mapping[str, str]] = lambda call: {}


def load(tensor: Any) -> Any:
    return tensor.numpy().astype("float64")
