"""Per op: the variants worth considering. Each module here is found by itself, and defines SPACE."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tilewright import contrib
from tilewright.hardware import Arch
from tilewright.runtime.kernel import Kernel

# Variants that ship together or not at all, such as one geometry in float16 and in bfloat16.
Group = tuple[Kernel[Any], ...]

MOST_TUNED = 24


class Space(NamedTuple):
    # It may offer variants that cannot be built; they are dropped.
    candidates: Callable[[Arch], Iterable[Group]]
    # What ships whatever the workload, so that tuning changes speed and never coverage.
    floor: Callable[[Arch], Iterable[Group]]
    # How many groups the tuner may add to the floor.
    most_tuned: Callable[[Arch], int] = lambda arch: MOST_TUNED

    @classmethod
    def by_family(cls, everywhere: Space, **families: Space) -> Space:
        """An architecture gets the variants of its own family, if any, and those that run everywhere."""

        def parts(arch: Arch) -> list[Space]:
            return [families[arch.family], everywhere] if arch.family in families else [everywhere]

        return cls(
            lambda arch: (group for part in parts(arch) for group in part.candidates(arch)),
            lambda arch: (group for part in parts(arch) for group in part.floor(arch)),
        )

    def valid_groups(self, arch: Arch) -> list[Group]:
        groups = dict.fromkeys([*self.floor(arch), *self.candidates(arch)])
        return [group for group in groups if not any(next(kernel.violations(), None) for kernel in group)]


def by_op() -> dict[str, Space]:
    # A user's module ships, so it cannot import Space.
    added = contrib._modules().items()
    return _built_in() | {op: Space(getattr(one, "candidates", one.floor), one.floor) for op, one in added}


@functools.cache
def _built_in() -> dict[str, Space]:
    names = sorted(
        module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")
    )
    return {name: importlib.import_module(f"{__name__}.{name}").SPACE for name in names}
