"""What a description says of itself: its traits, its settings, and its form in the manifest."""

import json
from dataclasses import dataclass, replace

import pytest

from tilewright import registry
from tilewright.config import Config, Settings
from tilewright.core.kernel import AuxiliaryKernel, Kernel
from tilewright.core.traits import Arithmetic, Size, trait, traits_of
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.hardware import ARCHS


@dataclass(frozen=True)
class Loop:
    dtype: DType = FLOAT16
    rows: Size = 64
    layout: Arithmetic[str] = "nt"
    undeclared: tuple[int, ...] = (1, 2)

    @property
    @trait
    def is_tall(self):
        return self.rows > 128


@dataclass(frozen=True)
class OtherLoop(Loop):
    pass


@dataclass(frozen=True)
class Composed(AuxiliaryKernel):
    template = name = "composed"
    tma = True

    loop: Loop
    stages: Size = 3


KERNEL = Composed(ARCHS["sm_90a"], Loop())


@pytest.mark.parametrize(
    ("loop", "differs"),
    [
        (Loop(rows=128), []),
        (Loop(dtype=BFLOAT16), []),
        (Loop(dtype=FLOAT32), ["arithmetic"]),
        (Loop(layout="nn"), ["arithmetic"]),
        (Loop(rows=256), ["protocol"]),
        (Loop(undeclared=(2, 1)), ["protocol"]),
        (OtherLoop(), ["protocol"]),
    ],
)
def test_a_choice_is_a_trait_unless_it_is_declared_less(loop, differs):
    first, second = (traits_of(one)._asdict() for one in (KERNEL, replace(KERNEL, loop=loop)))
    assert [kind for kind in first if first[kind] != second[kind]] == differs


def test_settings_are_the_attributes_that_a_kernel_has():
    assert KERNEL.settings == Settings(stages=3, tma=True)
    assert Config(stages=3, tma=True, async_copy=False, tile_m=64)._unmet_by(KERNEL) == ["tile_m"]
    assert KERNEL.resized(stages=5, tile_m=64) == replace(KERNEL, stages=5)


@pytest.mark.parametrize("arch", ARCHS.values(), ids=str)
def test_a_description_comes_back_from_json(arch):
    baseline = [
        one for space in registry.spaces().values() for group in space.baseline(arch) for one in group
    ]
    for kernel in (Composed(arch, Loop()), *baseline):
        assert Kernel.from_json(json.loads(json.dumps(kernel.to_json())), arch) == kernel
