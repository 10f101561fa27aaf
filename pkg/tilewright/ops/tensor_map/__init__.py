"""tw.TensorMap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NoReturn

from tilewright.core import map_rules
from tilewright.core.arguments import MapSpec
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.layout import Layout
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.tensor_map import map_specs
from tilewright.ops.tensor_map.boxes import Box, load_box, store_box
from tilewright.ops.tensor_map.map_specs import Integers, Options
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import map_encoding, streams
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.eager import eager


@eager
class TensorMap:
    """Tells the Tensor Memory Accelerator (TMA) how to cut boxes out of one array on a GPU.

    Make one with `tiled`, `im2col` or `im2col_wide`. `bytes(map)` is the `CUtensorMap` to pass to any CUDA
    kernel, and `load` and `store` run the real TMA instructions, to show what the map does. Whatever has a
    value for each axis lists them in the array's own order, which is the reverse of the driver's.

    Example:
        >>> x = tw.asarray([[0, 1, 2, 3], [4, 5, 6, 7]], "float32")
        >>> tw.TensorMap.tiled(x, (2, 4)).load((1, 0)).numpy().tolist()
        [[4.0, 5.0, 6.0, 7.0], [0.0, 0.0, 0.0, 0.0]]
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
        x: ArrayLike,
        box: Integers,
        *,
        element_strides: Integers | None = None,
        interleave: int | None = None,
        swizzle: int | None = None,
        l2_prefetch: int | None = None,
        fill: Literal["zero", "nan"] | str = "zero",
    ) -> TensorMap:
        """Makes a map of rectangular boxes.

        Args:
            x: An array of rank 1 to 5 on a GPU. Its last axis has a stride of 1, and its address and other
                strides are multiples of 16 bytes.
            box: A box's size on each axis, from 1 to 256. Its rows are a multiple of 16 bytes.
            element_strides: The step along each axis, from 1 to 8. The last is 1 unless interleaved.
            interleave: 16 or 32: the bytes of a group of channels, in a layout such as NC/8HWC8.
            swizzle: 32, 64 or 128: the bytes within which a row's 16-byte chunks are permuted in shared
                memory, against bank conflicts.
            l2_prefetch: 64, 128 or 256: how many bytes L2 fetches from DRAM at a time.
            fill: "zero" or "nan": what a load gives outside the array.

        Returns:
            The map, which keeps `x` alive.

        Raises:
            ShapeError: `x` is on the host, or a rule of TMA is broken. The message gives the limit.
            UnsupportedError: The GPU has no TMA.
        """
        options = Options(element_strides, interleave, swizzle, l2_prefetch, fill)
        return cls._over(x, lambda layout: map_specs.tiled(layout, box, options))

    @classmethod
    def im2col(
        cls,
        x: ArrayLike,
        *,
        lower: Integers,
        upper: Integers,
        channels: int,
        pixels: int,
        element_strides: Integers | None = None,
        interleave: int | None = None,
        swizzle: int | None = None,
        l2_prefetch: int | None = None,
        fill: Literal["zero", "nan"] | str = "zero",
    ) -> TensorMap:
        """Makes a map whose boxes, `[pixels, channels]`, are what one tap of a convolution's filter reads.

        The filter's first tap moves through a bounding box, from `lower` to `size - 1 + upper` on each axis
        of the image, and then on into the next image.

        Args:
            x: Images on a GPU: `[N, W, C]`, `[N, H, W, C]` or `[N, D, H, W, C]`.
            lower: For each axis of the image, `-padding`.
            upper: For each axis of the image, `padding - (filter - 1) * dilation`.
            channels: How many channels a box takes of each pixel, up to 256.
            pixels: How many pixels a box takes, up to 1024.
            element_strides: For a convolution with a stride, `(1, *stride, 1)`.
            interleave: As for `tiled`.
            swizzle: As for `tiled`.
            l2_prefetch: As for `tiled`.
            fill: As for `tiled`.

        Returns:
            The map, which keeps `x` alive.

        Raises:
            ShapeError: `x` is on the host, or a rule of TMA is broken. The message gives the limit.
            UnsupportedError: The GPU has no TMA.
        """
        options = Options(element_strides, interleave, swizzle, l2_prefetch, fill)
        return cls._over(x, lambda layout: map_specs.im2col(layout, lower, upper, channels, pixels, options))

    @classmethod
    def im2col_wide(
        cls,
        x: ArrayLike,
        *,
        lower: Integers,
        upper: Integers,
        channels: int,
        pixels: int,
        mode: Literal["w", "w128"] | str = "w",
        element_strides: Integers | None = None,
        interleave: int | None = None,
        swizzle: int | None = None,
        l2_prefetch: int | None = None,
        fill: Literal["zero", "nan"] | str = "zero",
    ) -> TensorMap:
        """Makes an im2col map that moves along W alone, with a halo that lets one load serve several taps.

        Args:
            x: As for `im2col`.
            lower: As for `im2col`, but one integer, for W.
            upper: Likewise.
            channels: As for `im2col`.
            pixels: As for `im2col`; 128 in mode "w128".
            mode: "w" puts one halo after the pixels, and "w128" has one for each run of 32.
            element_strides: As for `im2col`.
            interleave: Must be None.
            swizzle: 64 or 128.
            l2_prefetch: As for `tiled`.
            fill: As for `tiled`.

        Returns:
            The map, which keeps `x` alive.

        Raises:
            ShapeError: `x` is on the host, or a rule of TMA is broken. The message gives the limit.
            UnsupportedError: The GPU is older than Blackwell, or lacks the mode "w128".
        """
        if mode not in ("w", "w128"):
            raise ShapeError(f'mode is {mode!r}; it must be "w" or "w128"')
        options = Options(element_strides, interleave, swizzle, l2_prefetch, fill)
        return cls._over(
            x, lambda layout: map_specs.im2col(layout, lower, upper, channels, pixels, options, mode)
        )

    @classmethod
    def _over(cls, x: ArrayLike, describe: Callable[[Layout], MapSpec]) -> TensorMap:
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
    def array(self) -> AnyArray:
        """The very array that was given. The map keeps it alive."""
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The array's strides, in elements."""
        return self._view.strides

    @property
    def rank(self) -> int:
        """How many axes the array has."""
        return self._view.ndim

    def __bytes__(self) -> bytes:
        return self._encoded

    def __repr__(self) -> str:
        tiles = f"{self._spec.mode} boxes {Box.without_halo(self._spec).shape}"
        return f"tw.TensorMap({tiles} of {self._view._layout}, on device {self._view.device})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tw.TensorMap holds an address, so it cannot be pickled or copied: make another")

    def load(
        self, coordinates: Integers, offsets: Integers | None = None, *, stream: StreamLike = None
    ) -> AnyArray:
        """Copies one box out of the array. It is for looking at a map, and is not meant to be fast.

        Args:
            coordinates: Where the box starts on each axis. The last is a multiple of 16 bytes.
            offsets: For `im2col`, `tap * dilation` on each axis of the image; for `im2col_wide`,
                `(halo, shift)`.
            stream: Where to queue the launch; by default the current stream of the array's framework.

        Returns:
            The box, unswizzled, as a new array on the GPU.

        Raises:
            ShapeError: A coordinate or an offset is out of range, or the array has been reshaped in place.
            UnsupportedError: NVIDIA does not say what a copy through such a map moves.
        """
        return load_box(
            self._unmoved_array(), box=Box.to_load(self._spec, coordinates, offsets), stream=stream
        )

    def store(self, tile: ArrayLike, coordinates: Integers, *, stream: StreamLike = None) -> None:
        """Copies a tile into one box of a tiled map, and drops what lies outside the array.

        Args:
            tile: An array shaped as `load` gives it, on the same GPU. It must not overlap the map's array.
            coordinates: Where the box starts on each axis. None is negative, and the last is a multiple of
                16 bytes.
            stream: Where to queue the launch; by default the current stream of the arrays' framework.

        Raises:
            ShapeError: The tile does not fit the map, or the array is read-only.
            UnsupportedError: The map is not tiled, or NVIDIA does not say what a copy through it moves.
        """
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
