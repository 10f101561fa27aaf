"""Finds the ops: ours in tilewright.ops, and those of KERNELS= in tilewright.contrib.

An op is named after its folder, whose space.py defines SPACE and whose samples.py defines SAMPLES. A small
op can be one module that defines both.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import pkgutil
from types import ModuleType
from typing import NoReturn

from tilewright import aliases, contrib, ops
from tilewright.core.samples import Samples
from tilewright.core.space import Space
from tilewright.errors import Error


def modules_in(package: ModuleType) -> dict[str, ModuleType]:
    """By op. A name that begins with an underscore is no op."""
    return _modules_in(package.__name__, tuple(package.__path__))


@functools.cache
def _modules_in(package: str, folders: tuple[str, ...]) -> dict[str, ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(folders) if module.name[0] != "_")
    return {name: importlib.import_module(f"{package}.{name}") for name in names}


def _part_of(op: ModuleType, name: str) -> ModuleType:
    """The file of that name in an op's folder, or else the op's own module."""
    inner = f"{op.__name__}.{name}"
    return (
        importlib.import_module(inner) if hasattr(op, "__path__") and importlib.util.find_spec(inner) else op
    )


def _space_in(op: ModuleType) -> Space:
    module = _part_of(op, "space")
    return getattr(module, "SPACE", None) or aliases.space_in(module) or _lacks(module, "SPACE")


def _samples_in(op: ModuleType) -> Samples:
    module = _part_of(op, "samples")
    samples: Samples | None = getattr(module, "SAMPLES", None)
    return samples or _lacks(module, "SAMPLES")


def _lacks(module: ModuleType, name: str) -> NoReturn:
    raise Error(f"{module.__file__} must define {name}; if it is no op, begin its name with an underscore")


def spaces() -> dict[str, Space]:
    return {name: _space_in(op) for name, op in _ops().items()}


def samples_of(op: str) -> Samples:
    return _samples_in(_ops()[op])


def workload_samples() -> dict[str, Samples]:
    """Of the ops that a workload can name."""
    return {op: samples for op in _ops() if (samples := samples_of(op)).in_workloads}


def _ops() -> dict[str, ModuleType]:
    return modules_in(ops) | modules_in(contrib)
