"""An op's space: the variants that the tuner chooses from, and those that always ship."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tilewright.core.kernel import Kernel
from tilewright.hardware import Arch

# Variants that ship together or not at all, such as one geometry in float16 and in bfloat16.
Group = tuple[Kernel[Any], ...]

MOST_TUNED = 24


class Space(NamedTuple):
    # It may offer variants that cannot be built; they are dropped.
    candidates: Callable[[Arch], Iterable[Group]]
    # What ships whatever the workload, so that tuning changes speed and never coverage.
    baseline: Callable[[Arch], Iterable[Group]]
    # How many groups the tuner may add to the baseline.
    most_tuned: Callable[[Arch], int] = lambda arch: MOST_TUNED

    @classmethod
    def by_family(cls, everywhere: Space, **families: Space) -> Space:
        """An architecture gets the variants of its own family, if any, and those that run everywhere."""

        def parts(arch: Arch) -> list[Space]:
            return [families[arch.family], everywhere] if arch.family in families else [everywhere]

        return cls(
            lambda arch: (group for part in parts(arch) for group in part.candidates(arch)),
            lambda arch: (group for part in parts(arch) for group in part.baseline(arch)),
        )

    def valid_groups(self, arch: Arch) -> list[Group]:
        groups = dict.fromkeys([*self.baseline(arch), *self.candidates(arch)])
        return [group for group in groups if not any(next(kernel.violations(), None) for kernel in group)]
