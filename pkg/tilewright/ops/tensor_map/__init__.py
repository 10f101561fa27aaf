"""tw.TensorMap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tilewright.core import map_rules
from tilewright.core.arguments import MapSpec
from tilewright.core.layout import Layout
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.tensor_map import map_specs
from tilewright.ops.tensor_map.boxes import Box, load_box, store_box
from tilewright.ops.tensor_map.map_specs import Integers, Options
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import map_encoding, streams
from tilewright.runtime.cuda.device import get_device


class TensorMap:
    """How the Tensor Memory Accelerator cuts boxes out of one array. `bytes(map)` is its CUtensorMap.

    Make one with `tiled`, `im2col` or `im2col_wide`. Whatever has a value for each axis lists them in the
    array's own order.
    """

    __slots__ = ("__weakref__", "_array", "_encoded", "_spec", "_view")
    _array: Any
    _view: Tensor
    _spec: MapSpec
    _encoded: bytes

    def __init__(self, *_: object, **__: object) -> None:
        raise ShapeError("make a tw.TensorMap with TensorMap.tiled, .im2col or .im2col_wide")

    @classmethod
    def tiled(
        cls,
        x: Any,
        box: Integers,
        *,
        element_strides: Integers | None = None,
        interleave: int | None = None,
        swizzle: int | None = None,
        l2_prefetch: int | None = None,
        fill: str = "zero",
    ) -> TensorMap:
        """Boxes of that shape, from an array of rank 1 to 5."""
        options = Options(element_strides, interleave, swizzle, l2_prefetch, fill)
        return cls._over(x, lambda layout: map_specs.tiled(layout, box, options))

    @classmethod
    def im2col(
        cls,
        x: Any,
        *,
        lower: Integers,
        upper: Integers,
        channels: int,
        pixels: int,
        element_strides: Integers | None = None,
        interleave: int | None = None,
        swizzle: int | None = None,
        l2_prefetch: int | None = None,
        fill: str = "zero",
    ) -> TensorMap:
        """Boxes [pixels, channels] of one filter tap's input, from images [N, W, C] up to [N, D, H, W, C].

        For a convolution, `lower` is -padding and `upper` is padding - (filter - 1) * dilation.
        """
        options = Options(element_strides, interleave, swizzle, l2_prefetch, fill)
        return cls._over(x, lambda layout: map_specs.im2col(layout, lower, upper, channels, pixels, options))

    @classmethod
    def im2col_wide(
        cls,
        x: Any,
        *,
        lower: Integers,
        upper: Integers,
        channels: int,
        pixels: int,
        mode: str = "w",
        element_strides: Integers | None = None,
        interleave: int | None = None,
        swizzle: int | None = None,
        l2_prefetch: int | None = None,
        fill: str = "zero",
    ) -> TensorMap:
        """As `im2col`, but along W alone and with a halo. `mode` is "w" or "w128". It needs Blackwell."""
        if mode not in ("w", "w128"):
            raise ShapeError(f'mode is {mode!r}; it must be "w" or "w128"')
        options = Options(element_strides, interleave, swizzle, l2_prefetch, fill)
        return cls._over(
            x, lambda layout: map_specs.im2col(layout, lower, upper, channels, pixels, options, mode)
        )

    @classmethod
    def _over(cls, x: Any, describe: Callable[[Layout], MapSpec]) -> TensorMap:
        ordinal = foreign.locate("x", x)
        if ordinal is None:
            raise ShapeError(
                "x is on the host, and a tensor map describes a GPU's memory: pass tw.asarray(x)"
            )
        view, device = foreign.borrow("x", x, ordinal, streams.NO_SYNC), get_device(ordinal)
        spec = describe(view._layout)
        if view._address % (multiple := map_rules.alignment(spec)):
            raise ShapeError(
                f"x starts at {view._address:#x}; a tensor map needs a multiple of {multiple} bytes"
            )
        if not map_rules.has_mode(device.gpu.capability, spec.mode):
            major, minor = device.gpu.capability
            raise UnsupportedError(
                f"{device.name} has compute capability {major}.{minor}, and {map_rules.NEEDS[spec.mode]}"
            )
        # cuda.h lacks this rule, but the driver is reported to have it.
        if (box := Box.without_halo(spec)).nbytes > device.gpu.shared_bytes:
            raise ShapeError(
                f"a box of {box.shape} takes {box.nbytes} bytes; it must fit a block's shared memory, "
                f"{device.gpu.shared_bytes} bytes on {device.name}"
            )
        self = object.__new__(cls)
        self._array, self._view, self._spec = x, view, spec
        self._encoded = map_encoding.encode(spec, view._address, device)
        return self

    @property
    def array(self) -> Any:
        """The very array that was given. The map keeps it alive."""
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._view.strides

    @property
    def rank(self) -> int:
        return self._view.ndim

    def __bytes__(self) -> bytes:
        return self._encoded

    def __repr__(self) -> str:
        tiles = f"{self._spec.mode} boxes {Box.without_halo(self._spec).shape}"
        return f"tw.TensorMap({tiles} of {self._view._layout}, on device {self._view.device})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tw.TensorMap holds an address, so it cannot be pickled or copied: make another")

    def load(self, coordinates: Integers, offsets: Integers | None = None, *, stream: Any = None) -> Any:
        """The box that starts there, unswizzled, as a new array on the GPU."""
        return load_box(
            self._unmoved_array(), box=Box.to_load(self._spec, coordinates, offsets), stream=stream
        )

    def store(self, tile: Any, coordinates: Integers, *, stream: Any = None) -> None:
        """Writes a tile, shaped as `load` gives it, to the part of that box that lies in the array."""
        box = Box.to_store(self._spec, coordinates)
        if self._view._read_only:
            raise ShapeError("the map's array is read-only")
        if foreign.locate("tile", tile) != self._view.device:
            raise ShapeError(
                f"tile must be on device {self._view.device}, as the map's array is: see tw.asarray"
            )
        store_box(tile, box=box, out=self._unmoved_array(), stream=stream)

    def _unmoved_array(self) -> Any:
        """torch can give a tensor another shape or other memory in place."""
        now = foreign.borrow("the map's array", self._array, self._view.device, streams.NO_SYNC)
        if (now._address, now._layout) != (self._view._address, self._view._layout):
            raise ShapeError("the map's array has been moved or reshaped in place: make another map")
        return self._array
