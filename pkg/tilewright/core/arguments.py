"""A kernel's argument struct, declared once: templates render it and plans pack it."""

from __future__ import annotations

import dataclasses
import functools
import struct
import typing
from dataclasses import dataclass
from typing import NamedTuple, NewType

from tilewright.dtypes import DType

Int64 = NewType("Int64", int)


class Pair(NamedTuple):
    x: int
    y: int


class FastDivmod(NamedTuple):
    """A number with the reciprocal that lets a kernel divide by it: see FastDivmod in prelude.cuh."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> FastDivmod:
        shift = (value - 1).bit_length()
        return cls(value, (((1 << shift) - value) << 32) // value + 1, shift)


class Address(NamedTuple):
    """A place in one of a call's arrays, whose own addresses are known only at launch."""

    slot: int
    offset: int = 0  # in bytes

    def plus(self, nbytes: int) -> Address:
        return Address(self.slot, self.offset + nbytes)


class Im2col(NamedTuple):
    """How far the bounding box of a filter's base reaches past each end of the image, W first."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    wide: str | None = None  # "w" or "w128": the box is one row high, and has corners for W alone


class MapSpec(NamedTuple):
    """A tensor map, in the driver's terms: the innermost axis comes first, and has no stride.

    Where it is interleaved, that axis is W and counts whole groups of channels. See map_rules.py for limits.
    """

    address: Address
    element_bytes: int
    extents: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]  # of an im2col map: channels, then pixels
    swizzle_bytes: int
    element_strides: tuple[int, ...] = ()  # all ones if left out
    im2col: Im2col | None = None
    interleave_bytes: int = 0
    l2_prefetch_bytes: int = 256  # the next step along a row finds its half of these in L2 already
    nan_fill: DType | None = None  # the type whose NaN stands for what lies outside, in place of zero
    swizzle_atom_bytes: int = 16  # the pieces that it moves; from sm_100 on, the widest swizzle has 32 too

    @property
    def mode(self) -> str:
        return (self.im2col.wide or "im2col") if self.im2col else "tiled"


class _Kind(NamedTuple):
    name: str
    format: str
    alignment: int


_POINTER, _TENSOR_MAP = _Kind("pointer", "8x", 8), _Kind("tensor_map", "128x", 128)
_KINDS: dict[object, _Kind] = {
    int: _Kind("int32", "i", 4),
    Int64: _Kind("int64", "q", 8),
    float: _Kind("float32", "f", 4),
    Pair: _Kind("pair", "2i", 8),
    FastDivmod: _Kind("divisor", "3I", 4),
    Address: _POINTER,
    Address | None: _POINTER,
    MapSpec: _TENSOR_MAP,
    MapSpec | None: _TENSOR_MAP,
}


class Field(NamedTuple):
    name: str
    kind: str
    format: str
    offset: int


class StructLayout(NamedTuple):
    fields: tuple[Field, ...]
    nbytes: int


class Packed(NamedTuple):
    """The constants in place, and by their offsets the fields that each launch fills in."""

    constants: bytes
    pointers: dict[int, Address]
    maps: dict[int, MapSpec]


@dataclass(frozen=True)
class Arguments:
    """Subclasses list the fields. One that is None stays zero."""

    @classmethod
    def layout(cls) -> StructLayout:
        return _lay_out(cls)  # type: ignore[arg-type]

    def pack(self) -> Packed:
        layout = self.layout()
        constants = bytearray(layout.nbytes)
        pointers, maps = {}, {}
        for field in layout.fields:
            value = getattr(self, field.name)
            if isinstance(value, Address):
                pointers[field.offset] = value
            elif isinstance(value, MapSpec):
                maps[field.offset] = value
            elif value is not None:
                values = value if isinstance(value, tuple) else (value,)
                struct.pack_into(field.format, constants, field.offset, *values)
        return Packed(bytes(constants), pointers, maps)


@functools.cache
def _lay_out(arguments: type[Arguments]) -> StructLayout:
    hints = typing.get_type_hints(arguments)
    kinds = {field.name: _KINDS[hints[field.name]] for field in dataclasses.fields(arguments)}
    fields, end = [], 0
    # Widest alignment first leaves no padding between fields.
    for name, kind in sorted(kinds.items(), key=lambda item: -item[1].alignment):
        fields.append(Field(name, kind.name, kind.format, end))
        end += struct.calcsize(kind.format)
    alignment = max(kind.alignment for kind in kinds.values())
    return StructLayout(tuple(fields), -(-end // alignment) * alignment)
