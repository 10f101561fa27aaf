"""The kernels of TensorMap.load and TensorMap.store, for every architecture with TMA."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core.space import Group, Space
from tilewright.hardware import Arch
from tilewright.ops.tensor_map.kernels import BoxLoad, BoxStore


def baseline(arch: Arch) -> Iterator[Group]:
    if not any(BoxLoad(arch).violations()):
        yield BoxLoad(arch), BoxStore(arch)


SPACE = Space(baseline, baseline)
