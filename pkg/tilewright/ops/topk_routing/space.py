"""The one variant of tw.topk_routing."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core.space import Group, Space
from tilewright.hardware import Arch
from tilewright.ops.topk_routing.kernel import Tournament


def baseline(arch: Arch) -> Iterator[Group]:
    yield (Tournament(arch),)


SPACE = Space(baseline, baseline)
