"""One box of a tensor map, loaded or stored: the calls behind TensorMap.load and TensorMap.store."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tilewright.core import map_rules
from tilewright.core.arguments import Address, MapSpec
from tilewright.core.lowering import Lowering, Operand, Output
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.tensor_map.map_specs import Integers, in_groups, innermost_first
from tilewright.runtime.op import Op

_COORDINATE_LIMIT = 1 << 31
# By wide mode: how many runs of pixels get a halo, and the longest halo.
_HALOS = {"w": (1, 511), "w128": (4, 31)}
_MOST_SHIFT = 31


@dataclass(frozen=True)
class Box:
    """Checked, and in the instruction's terms: the innermost axis comes first."""

    spec: MapSpec
    at: tuple[int, ...]
    offsets: tuple[int, ...] = ()

    @classmethod
    def to_load(cls, spec: MapSpec, coordinates: Integers, offsets: Integers | None = None) -> Box:
        at = _coordinates(spec, coordinates, -_COORDINATE_LIMIT)
        if spec.im2col is None:
            if offsets is not None:
                raise ShapeError(f"offsets is {offsets!r}; only an im2col map takes offsets")
            return cls(spec, at)
        _require_base_inside(spec, at)
        return cls(spec, at, _offsets(spec, offsets))

    @classmethod
    def to_store(cls, spec: MapSpec, coordinates: Integers) -> Box:
        if spec.im2col:
            raise UnsupportedError("this is an im2col map, and only a tiled map stores")
        return cls(spec, _coordinates(spec, coordinates, 0))

    @classmethod
    def without_halo(cls, spec: MapSpec) -> Box:
        """The least that any copy moves. It lies nowhere."""
        return cls(spec, (), (0, 0))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the tile, in the array's order."""
        spec = self.spec
        if spec.im2col:
            channels, pixels = spec.box
            halo = _HALOS[spec.mode][0] * self.offsets[0] if spec.im2col.wide else 0
            return pixels + halo, channels
        inner, *outer = (-(-side // step) for side, step in zip(spec.box, spec.element_strides, strict=True))
        return *outer[::-1], inner * (spec.interleave_bytes // spec.element_bytes or 1)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.spec.element_bytes


def _coordinates(spec: MapSpec, coordinates: Integers, least: int) -> tuple[int, ...]:
    _require_defined(spec)
    inner, *outer = at = innermost_first("coordinates", coordinates, len(spec.extents))
    if min(at) < least or max(at) >= _COORDINATE_LIMIT:
        limits = "from -2^31 to 2^31 - 1" if least else "from 0 to 2^31 - 1 for a store"
        raise ShapeError(f"coordinates is {at[::-1]}; each must be {limits}")
    if not spec.interleave_bytes and inner * spec.element_bytes % map_rules.ALIGNMENT:
        raise ShapeError(
            f"the last coordinate is {inner}, {inner * spec.element_bytes} bytes into a row; a box must "
            f"start on a multiple of {map_rules.ALIGNMENT} bytes"
        )
    return in_groups(spec, "the last coordinate", inner), *outer


def _require_defined(spec: MapSpec) -> None:
    """The driver takes these maps, but NVIDIA does not say what TMA then moves. A wrong guess would hang."""
    if spec.im2col and spec.element_strides[-1] != 1:
        raise UnsupportedError(
            f"element_strides is {spec.element_strides[::-1]}; an im2col load needs the first, N's, to be 1"
        )
    if not spec.interleave_bytes:
        return
    if spec.interleave_bytes == 16 and spec.swizzle_bytes:
        raise UnsupportedError(
            f"swizzle is {spec.swizzle_bytes}; with interleave=16 a copy needs None, since any other is "
            "reported to trap on a B200"
        )
    group = spec.interleave_bytes // spec.element_bytes
    if spec.im2col and spec.box[0] != group:
        raise UnsupportedError(f"channels is {spec.box[0]}; an interleaved load takes one group of {group}")
    if not spec.im2col and spec.box[-2] != 1:
        raise UnsupportedError(
            f"the box's side on axis 1 is {spec.box[-2]}; in an interleaved array that axis numbers the "
            "groups of channels, and a copy takes 1"
        )


def _require_base_inside(spec: MapSpec, at: tuple[int, ...]) -> None:
    assert spec.im2col
    bases = zip(
        "WHD",
        at[0 if spec.interleave_bytes else 1 :],
        map_rules.filter_bases(spec, spec.im2col),
        strict=False,
    )
    for axis, base, allowed in bases:
        if base >= allowed.stop or (base < allowed.start and not spec.im2col.wide):
            raise ShapeError(
                f"the coordinate along {axis} is {base}; the filter's base must lie in the bounding box, "
                f"from {allowed.start} to {allowed[-1]}"
            )


def _offsets(spec: MapSpec, offsets: Integers | None) -> tuple[int, ...]:
    assert spec.im2col
    if wide := spec.im2col.wide:
        shift, halo = innermost_first("offsets", (0, 0) if offsets is None else offsets, 2, "halo and shift")
        if not (0 <= halo <= _HALOS[wide][1] and 0 <= shift <= _MOST_SHIFT):
            raise ShapeError(
                f"offsets is {(halo, shift)}; the halo must be from 0 to {_HALOS[wide][1]}, and the shift "
                f"from 0 to {_MOST_SHIFT}"
            )
        return halo, shift
    rank = len(spec.extents)
    if offsets is None:
        return (0,) * (rank - 2)
    tap = innermost_first("offsets", offsets, rank - 2, "one for each axis of an image")
    if min(tap) < 0 or max(tap) > map_rules.most_offset(rank):
        raise ShapeError(
            f"offsets is {tap[::-1]}; at rank {rank} each must be from 0 to {map_rules.most_offset(rank)}"
        )
    return tap


@dataclass(frozen=True)
class BoxProblem:
    box: Box
    array: Address
    tile: Operand
    stores: bool

    @property
    def op(self) -> str:
        return "tensor_map"

    @property
    def flops(self) -> int:
        return 0

    @property
    def nbytes(self) -> int:
        return self.box.nbytes

    @property
    def key(self) -> str:
        return f"tensor_map {'store' if self.stores else 'load'} {self.box.spec.mode} {self.nbytes}"


def load_box(x: Any, *, box: Box, out: Any = None, config: Any = None, stream: Any = None) -> Any:
    return LOAD.run((x,), (box, config), out, stream)


def store_box(tile: Any, *, box: Box, out: Any, config: Any = None, stream: Any = None) -> Any:
    return STORE.run((tile,), (box, config), out, stream)


def _lower_load(x: Operand, out: Output, *, box: Box) -> Lowering:
    tile = out.holding(x.layout.dtype, box.shape)
    return Lowering(tile.layout, [BoxProblem(box, Address(x.slot), tile, stores=False)])


def _lower_store(tile: Operand, out: Output, *, box: Box) -> Lowering:
    assert out.given
    if (tile.layout.dtype, tile.layout.shape) != (out.given.dtype, box.shape):
        raise ShapeError(
            f"tile is {tile.layout.dtype} {tile.layout.shape}; this map stores {out.given.dtype} {box.shape}"
        )
    if out.given.may_overlap_itself():
        raise ShapeError(f"the map's array has strides {out.given.strides}, so its elements may overlap")
    return Lowering(out.given, [BoxProblem(box, Address(out.slot), tile, stores=True)])


# A map fixes its array's shape.
LOAD = Op(load_box, _lower_load, public=False, varying={})
STORE = Op(store_box, _lower_store, public=False, varying={})
