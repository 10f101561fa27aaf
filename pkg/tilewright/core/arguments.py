"""A kernel's argument struct, declared once: templates render it and plans pack it."""

from __future__ import annotations

import dataclasses
import functools
import struct
import typing
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any, NamedTuple, NewType

from tilewright.core.sizes import Size, value_of
from tilewright.dtypes import DType

Int64 = NewType("Int64", int)


class FloatType(IntEnum):
    """An element type that a kernel learns only at run time."""

    FLOAT16 = 0
    BFLOAT16 = 1
    FLOAT32 = 2

    @classmethod
    def of(cls, dtype: DType) -> FloatType:
        return cls[dtype.name.upper()]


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
    tf32: bool = False  # float32 is rounded to the nearest tf32 on its way to shared memory

    @property
    def mode(self) -> str:
        return (self.im2col.wide or "im2col") if self.im2col else "tiled"


class Field(NamedTuple):
    name: str
    type: Any  # a key of _SCALARS, an IntEnum or an Arguments
    length: int | None  # if it is an array
    offset: int
    element_bytes: int
    format: str  # for the struct module; "" if it is a struct itself

    @property
    def c_type(self) -> str:
        return _SCALARS[self.type].c_type if self.type in _SCALARS else str(self.type.__name__)


class StructLayout(NamedTuple):
    fields: tuple[Field, ...]
    nbytes: int
    alignment: int


class Packed(NamedTuple):
    """The constants in place, and by their offsets the fields that each launch fills in."""

    constants: bytes
    pointers: dict[int, Address]
    maps: dict[int, MapSpec]
    sizes: dict[int, tuple[str, Size]]  # each with its format; `constants` has their present values


@dataclass(frozen=True)
class Arguments:
    """Subclasses list the fields. One that is None stays zero.

    A field may be another Arguments or an IntEnum, and C++ knows either by its Python name.
    `Annotated[Sequence[int], 5]` is an array of five.
    """

    @classmethod
    def layout(cls) -> StructLayout:
        return _lay_out(cls)  # type: ignore[arg-type]

    @classmethod
    def uses(cls) -> list[Any]:
        """The enums and structs that its fields are made of, each after those that it needs itself."""
        found = []
        for field in cls.layout().fields:
            if field.type not in _SCALARS:
                found += [*field.type.uses(), field.type] if _is_struct(field.type) else [field.type]
        return list(dict.fromkeys(found))

    @classmethod
    def structs(cls) -> list[type[Arguments]]:
        return [used for used in cls.uses() if _is_struct(used)]

    @classmethod
    def enums(cls) -> list[type[IntEnum]]:
        return [used for used in cls.uses() if not _is_struct(used)]

    def pack(self) -> Packed:
        constants = bytearray(self.layout().nbytes)
        places: dict[object, dict[int, Any]] = {Address: {}, MapSpec: {}, Size: {}}
        self._pack_into(constants, places, 0)
        return Packed(bytes(constants), places[Address], places[MapSpec], places[Size])

    def _pack_into(self, constants: bytearray, places: dict[object, dict[int, Any]], start: int) -> None:
        for name, kind, length, offset, element_bytes, code in self.layout().fields:
            given = getattr(self, name)
            if length and len(given) > length:
                raise ValueError(f"{name} has {len(given)} elements, and room for {length}")
            for value in given if length else (given,):
                if value is None:
                    pass
                elif kind in places:
                    places[kind][start + offset] = value
                elif code:
                    values = value if kind is FastDivmod or kind is Pair else (value,)
                    if kind is not float and Size in map(type, values):
                        for index, size in enumerate(values):
                            if type(size) is Size:
                                places[Size][start + offset + 4 * index] = code[-1], size
                        values = map(value_of, values)
                    struct.pack_into(code, constants, start + offset, *values)
                elif type(value) is kind:
                    value._pack_into(constants, places, start + offset)
                else:
                    raise TypeError(f"{name} is a {type(value).__name__}, not a {kind.__name__}")
                offset += element_bytes


class _Scalar(NamedTuple):
    c_type: str
    format: str
    alignment: int


_SCALARS: dict[object, _Scalar] = {
    int: _Scalar("int", "i", 4),
    bool: _Scalar("int", "i", 4),  # instructions read the constant bank in words
    Int64: _Scalar("int64_t", "q", 8),
    float: _Scalar("float", "f", 4),
    Pair: _Scalar("int2", "2i", 8),
    FastDivmod: _Scalar("FastDivmod", "3I", 4),
    Address: _Scalar("uint8_t*", "8x", 8),
    MapSpec: _Scalar("TensorMap", "128x", 128),
}


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Arguments)


def _element_of(hint: Any) -> tuple[Any, int | None]:
    """The type of a field's elements, and their number if it is an array."""
    if typing.get_origin(hint) is Annotated:
        sequence, length = typing.get_args(hint)
        return _element_of(typing.get_args(sequence)[0])[0], length
    kind, *_ = [member for member in typing.get_args(hint) if member is not type(None)] or [hint]
    if not (kind in _SCALARS or _is_struct(kind) or (isinstance(kind, type) and issubclass(kind, IntEnum))):
        raise TypeError(f"a kernel cannot take an argument of type {hint}")
    return kind, None


def _storage(kind: Any) -> tuple[int, int, str]:
    """Its alignment, size and format."""
    if _is_struct(kind):
        return kind.layout().alignment, kind.layout().nbytes, ""
    scalar = _SCALARS.get(kind, _SCALARS[int])
    return scalar.alignment, struct.calcsize(scalar.format), scalar.format


@functools.cache
def _lay_out(arguments: type[Arguments]) -> StructLayout:
    hints = typing.get_type_hints(arguments, include_extras=True)
    members = [(field.name, *_element_of(hints[field.name])) for field in dataclasses.fields(arguments)]
    # Widest alignment first leaves no padding between fields.
    members.sort(key=lambda member: -_storage(member[1])[0])
    fields, end = [], 0
    for name, kind, length in members:
        fields.append(Field(name, kind, length, end, *_storage(kind)[1:]))
        end += fields[-1].element_bytes * (length or 1)
    alignment, _, _ = _storage(fields[0].type)
    return StructLayout(tuple(fields), -(-end // alignment) * alignment, alignment)
