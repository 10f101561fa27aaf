import random
import struct
from collections.abc import Sequence
from dataclasses import dataclass, make_dataclass
from enum import IntEnum
from typing import Annotated

import pytest

from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64, MapSpec


def test_a_reciprocal_divides_exactly_as_the_kernels_use_it():
    rng, largest = random.Random(0), (1 << 31) - 1
    for value in (
        *range(1, 70),
        *(rng.randint(1, largest >> rng.randrange(30)) for _ in range(500)),
        largest,
    ):
        _, multiplier, shift = FastDivmod.of(value)
        assert multiplier < 1 << 32
        last_multiple = largest // value * value
        for dividend in (0, value - 1, value, last_multiple - 1, last_multiple, largest):
            total = (dividend * multiplier >> 32) + dividend
            assert total < 1 << 32 and total >> shift == dividend // value


class Colour(IntEnum):
    RED = 0
    DARK_BLUE = 7


@dataclass(frozen=True)
class Inner(Arguments):
    colour: Colour
    place: Address
    is_set: bool


@dataclass(frozen=True)
class Outer(Arguments):
    count: int
    first: Inner
    absent: Inner | None
    sizes: Annotated[Sequence[Int64], 3]
    boxes: MapSpec


BOXES = MapSpec(Address(0), 2, (8,), (), (8,), 0)


def test_nested_structs_pack_flat():
    packed = Outer(5, Inner(Colour.DARK_BLUE, Address(1, 32), True), None, [-1, 2], BOXES).pack()
    assert packed.maps == {0: BOXES}
    assert packed.pointers == {128: Address(1, 32)}
    assert packed.constants == struct.pack("128x 8x2i 16x 3q i 68x", 7, 1, -1, 2, 0, 5)
    assert (Outer.structs(), Outer.enums()) == ([Inner], [Colour])


def test_what_would_spill_into_the_next_field_is_refused():
    inner = Inner(Colour.RED, Address(1), False)
    with pytest.raises(ValueError, match="sizes has 4 elements, and room for 3"):
        Outer(0, inner, None, [0] * 4, BOXES).pack()
    with pytest.raises(TypeError, match="first is a Outer"):
        Outer(0, Outer(0, inner, None, [], BOXES), None, [], BOXES).pack()


def test_a_field_of_an_unknown_type_is_refused():
    with pytest.raises(TypeError, match=r"cannot take an argument of type .*str"):
        make_dataclass("Named", [("name", str)], bases=(Arguments,), frozen=True).layout()
