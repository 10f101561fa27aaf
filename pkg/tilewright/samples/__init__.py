"""Per op: sample calls (workload rows, and trials of one variant) and the right answer to them.

`explain`, `check`, the tuner, the benchmarks and the tests all reach an op through its Samples, so a new op
joins them by adding a module here. No op ever computes its result with this package.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright import contrib
from tilewright.hardware import Gpu
from tilewright.runtime.op import Call
from tilewright.samples._row import Row

if TYPE_CHECKING:
    from tilewright.runtime.ndarrays import Array

# A block of a result: one slice for each axis.
Window = tuple[slice, ...]


class Expected(NamedTuple):
    values: Array  # float64
    slack: Array | float  # how far a right kernel may be from them before its final rounding


class Samples(NamedTuple):
    row: type[Row]
    # (kernel, gpu): small calls around the edges of that variant; it may refuse some of them
    trials: Callable[[Any, Gpu], Iterator[Call]]
    # (call, operands as tw.Tensors, window): it downloads only what the window needs
    reference: Callable[[Call, tuple[Any, ...], Window], Expected]
    # (call, a NumPy generator): by name, the values of operands that random ones would not suit, such as ids
    chosen_operands: Callable[[Call, Any], Mapping[str, Array]] = lambda call, random: {}
    # As `reference`, for the further results. Their axes are the result's first ones.
    further_references: Callable[[Call, tuple[Any, ...], Window], list[Expected]] | None = None


def by_op() -> dict[str, Samples]:
    return _built_in() | {op: module.SAMPLES for op, module in contrib._modules().items()}


def of(op: str) -> Samples:
    """As `by_op`, but also for kernels that no workload names. Their module's name begins with `_`."""
    return by_op().get(op) or importlib.import_module(f"{__name__}._{op}").SAMPLES


@functools.cache
def _built_in() -> dict[str, Samples]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
    return {name: importlib.import_module(f"{__name__}.{name}").SAMPLES for name in sorted(names)}
