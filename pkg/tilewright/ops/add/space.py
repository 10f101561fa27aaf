"""The variants of tw.add. They are few and small, so all of them ship."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core.space import Group, Space
from tilewright.dtypes import FLOAT_DTYPES
from tilewright.hardware import Arch
from tilewright.ops.add.kernels import TmaAdd, VectorAdd


def baseline(arch: Arch) -> Iterator[Group]:
    for family in (VectorAdd, TmaAdd):
        group = tuple(family(arch, dtype) for dtype in FLOAT_DTYPES)
        if not any(group[0].violations()):
            yield group


SPACE = Space(baseline, baseline)
