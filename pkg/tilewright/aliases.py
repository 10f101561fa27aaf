"""The modules and names against which a KERNELS= folder was written in release 0.1. Our own ops use none.

templates/include/aliases.cuh does the same for its CUDA.
"""

from __future__ import annotations

import importlib
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilewright.core import arguments, call, kernel, lowering, mma, row, samples
from tilewright.core.layout import Layout
from tilewright.core.space import Space
from tilewright.runtime import op


@dataclass(frozen=True)
class Kernel(kernel.Kernel[kernel.P]):
    @property
    def programmatic(self) -> bool:
        return super().pdl

    @property
    def pdl(self) -> bool:
        return self.programmatic

    @property
    def companions(self) -> tuple[kernel.Kernel[Any], ...]:
        return ()

    @property
    def auxiliaries(self) -> tuple[kernel.Kernel[Any], ...]:
        return self.companions


@dataclass(frozen=True)
class Companion(kernel.AuxiliaryKernel, Kernel[Any]):
    pass


class Statement(lowering.Lowering):
    def __init__(
        self,
        result: Layout,
        problems: Sequence[kernel.Problem],
        scratch_bytes: int = 0,
        elementwise: bool = False,
        further_results: Sequence[Layout] = (),
    ) -> None:
        super().__init__([result, *further_results], problems, scratch_bytes, elementwise)


def _expected(values: Any, slack: Any) -> samples.Expected:
    return samples.Expected(values, slack)


def _samples(row: Any, trials: Callable[..., Any], *others: Any, **named: Any) -> samples.Samples:
    return samples.Samples(row, trials, *others, **named)


def space_in(module: ModuleType) -> Space | None:
    """An op gave `floor(arch)`, and perhaps `candidates(arch)`, in place of SPACE."""
    floor = getattr(module, "floor", None)
    return floor and Space(getattr(module, "candidates", floor), floor)


# By old name: the module that has its contents now, and the names that differ there.
_MODULES: dict[str, tuple[str, dict[str, object]]] = {
    "kernels": ("core", {}),
    "kernels.tile": ("core.tile", {"STRIP_ROWS": mma.FRAGMENT_ROWS}),
    "ops.matrices": ("core.matrices", {}),
    "runtime.arguments": ("core.arguments", {"Divisor": arguments.FastDivmod}),
    "runtime.kernel": ("core.kernel", {"Kernel": Kernel, "Companion": Companion}),
    "runtime.layout": ("core.layout", {}),
    "runtime.map_rules": ("core.map_rules", {}),
    "runtime.statement": ("core.lowering", {"Statement": Statement}),
    "samples": ("core.samples", {"Expected": _expected, "Samples": _samples, "Row": row.Row}),
    "samples._row": ("core.row", {}),
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == __package__ and old in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        new, renamed = _MODULES[module.__name__.partition(".")[2]]
        contents = vars(importlib.import_module(f"{__package__}.{new}"))
        vars(module).update({name: value for name, value in contents.items() if name[0] != "_"}, **renamed)


def _init_op(
    self: op.Op, function: Any, lower: Any = None, *others: Any, state: Any = None, **named: Any
) -> None:
    """An op was `Op(function, state, public=True)`."""
    if others and isinstance(others[0], bool):
        named["public"], others = others[0], ()
    call.OpSpec.__init__(self, function, lower or state, *others, **named)


def install() -> None:
    sys.meta_path.append(_Finder())
    # This module is still there, but Call has left it, and `state` is called `lower`.
    vars(op).setdefault("Call", call.Call)
    call.Call.state = call.Call.lower  # type: ignore[attr-defined]
    op.Op.__init__ = _init_op  # type: ignore[method-assign, assignment]
