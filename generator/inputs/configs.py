"""CONFIGS=: variants that ship whether or not the tuner would keep them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from generator import BuildError
from generator.inputs import tables
from tilewright import registry, retired
from tilewright.config import SIZES, Config
from tilewright.core.kernel import Kernel, Problem
from tilewright.core.space import Group
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import Error
from tilewright.hardware import Arch, Gpu

_CONFIG_KEYS = tuple(field.name for field in dataclasses.fields(Config))
_KEYS = (*_CONFIG_KEYS, "op", "dtype", "layout")
# The functions that run another op's kernels.
_OP_OF = {"linear": "matmul", "moe": "grouped_matmul"}


class Request(NamedTuple):
    """One [[config]] table. A dtype or layout of None asks for each one."""

    place: str
    config: Config
    op: str
    dtype: DType | None
    layout: str | None

    def admits(self, kernel: Kernel[Any]) -> bool:
        return (
            kernel.op == self.op
            and self.dtype in (None, kernel.settings.dtype)
            and self.layout in (None, kernel.settings.layout)
            and not self.config._unmet_by(kernel)
        )

    def successors(self, arch: Arch) -> list[Request]:
        return [self._replace(config=one) for one in retired.successors(self.config, self.op, arch.family)]

    def is_met_by(self, kernel: Kernel[Any]) -> bool:
        return any(one.admits(kernel) for one in (self, *self.successors(kernel.arch)))


def read(path: Path) -> list[Request]:
    return [_request(place, table) for place, table in tables.read(path, "config", _KEYS).items()]


def _request(place: str, table: dict[str, Any]) -> Request:
    try:
        config = Config(**{key: table[key] for key in _CONFIG_KEYS if key in table})
        dtype = as_dtype(table["dtype"]) if "dtype" in table else None
    except Error as error:
        raise BuildError(f"{place}: {error}") from None
    layout = str(table["layout"]).strip().lower() if "layout" in table else None
    return Request(place, config, _op_named(place, str(table.get("op", "matmul"))), dtype, layout)


def _op_named(place: str, text: str) -> str:
    ops = _OP_OF | {op: op for op in registry.spaces()}
    if op := ops.get(text) or ops.get(text.strip().lower().removeprefix("tw.")):
        return op
    raise BuildError(f"{place}: op is {text!r}; it must be one of {', '.join(sorted(ops))}")


def resized(request: Request, groups: Iterable[Group]) -> list[Kernel[Any]]:
    """The space's variants with the requested sizes in place of their own, buildable or not."""
    sizes = {name: getattr(request.config, name) for name in SIZES if getattr(request.config, name)}
    found = dict.fromkeys(kernel.resized(**sizes) for group in groups for kernel in group)
    return [kernel for kernel in found if request.admits(kernel)]


def satisfy(request: Request, groups: Iterable[Group], problems: Sequence[Problem], gpu: Gpu) -> list[Group]:
    """For each dtype, layout and precision, the variant that suits the workload best."""
    kinds: dict[tuple[object, ...], list[Kernel[Any]]] = {}
    for kernel in resized(request, groups):
        if not any(kernel.violations()):
            kind = kernel.settings.dtype, kernel.settings.layout, kernel.settings.tf32
            kinds.setdefault(kind, []).append(kernel)

    def unsuitability(kernel: Kernel[Any]) -> tuple[int, float]:
        times = [kernel.cost(one, gpu).seconds for one in problems if kernel.refusal(one, gpu) is None]
        return -len(times), sum(map(math.log, times))

    return [(min(kernels, key=unsuitability),) for kernels in kinds.values()]


def why_unsatisfied(request: Request, groups: Iterable[Group]) -> str:
    groups = list(groups)
    settings = [kernel.settings for group in groups for kernel in group if kernel.op == request.op]
    for name in ("dtype", "layout"):
        asked, offered = getattr(request, name), {getattr(one, name) for one in settings} - {None}
        if asked is not None and asked not in offered:
            cure = f"it must be one of {', '.join(sorted(map(str, offered)))}" if offered else "leave it out"
            return f"{request.place}: {name} is {str(asked)!r}; for {request.op} {cure}"
    objections = [list(kernel.violations()) for kernel in resized(request, groups)]
    fewest = min(objections, key=len, default=["no kernel has such a combination"])
    return f"{request.place} cannot be built: {'; '.join(fewest)}"
