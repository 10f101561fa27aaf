"""The one variant of tw.write_kv_cache."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core.space import Group, Space
from tilewright.hardware import Arch
from tilewright.ops.write_kv_cache.kernel import Scatter


def baseline(arch: Arch) -> Iterator[Group]:
    yield (Scatter(arch),)


SPACE = Space(baseline, baseline)
