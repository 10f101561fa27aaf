"""Batches of images, as kernels see them, and how a filter sweeps over them."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.core.arguments import Address
from tilewright.core.layout import WIDEST_ALIGNMENT, Layout
from tilewright.core.lowering import Operand
from tilewright.core.matrices import Axis, Matrices, broadcast_strides, try_merging
from tilewright.dtypes import DType

# Elements of 16 bits in the 16 bytes that TMA and cp.async move at a time.
CHUNK = 8


class Axes(NamedTuple):
    image: int
    row: int
    pixel: int
    channel: int


class Sweep(NamedTuple):
    """A filter's way along one axis of an image."""

    taps: int
    outputs: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # of padding
    after: int = 0

    @property
    def reach(self) -> int:
        """From the filter's first tap to its last."""
        return (self.taps - 1) * self.dilation

    @property
    def is_padded(self) -> bool:
        return self.before + self.after > 0

    @property
    def is_identity(self) -> bool:
        return self.taps == self.stride == 1 and not self.is_padded

    def __str__(self) -> str:
        return f"{self.taps}s{self.stride}d{self.dilation}p{self.before},{self.after}"


class Images(NamedTuple):
    """A weight is one too, with an image for each filter. Strides are in elements, and 0 for a size of 1."""

    name: str
    address: Address
    alignment: int
    dtype: DType
    shape: Axes
    strides: Axes

    @classmethod
    def of(cls, operand: Operand) -> Images:
        """From [N, C, H, W] or [C, H, W]."""
        layout = operand.layout
        n, c, h, w = (1, *layout.shape)[-4:]
        image, channel, row, pixel = broadcast_strides(layout.shape, layout.strides, 4)
        place = operand.name, Address(operand.slot), layout.alignment
        return cls(*place, layout.dtype, Axes(n, h, w, c), Axes(image, row, pixel, channel))

    def viewed(self, shape: Axes, strides: Axes) -> Images:
        return self._replace(shape=shape, strides=Axes(*broadcast_strides(shape, strides, 4)))

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.shape, self.strides, self.alignment)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def has_adjacent_channels(self) -> bool:
        return self.shape.channel == 1 or self.strides.channel == 1

    @property
    def has_chunks(self) -> bool:
        """Whether each pixel's channels lie side by side from a multiple of 16 bytes on, going forwards."""
        axes = zip(self.shape[:3], self.strides[:3], strict=True)
        steps_by_chunks = all(size == 1 or (stride > 0 and stride % CHUNK == 0) for size, stride in axes)
        is_aligned = self.alignment == WIDEST_ALIGNMENT
        return self.shape.channel > 0 and self.has_adjacent_channels and steps_by_chunks and is_aligned

    def as_rows(self) -> Matrices | None:
        """One matrix with a row for each pixel, if the strides allow it."""
        image, row, pixel, _ = (
            Axis(size, (step,)) for size, step in zip(self.shape, self.strides, strict=True)
        )
        plane = try_merging(row, pixel)
        if not (pixels := plane and try_merging(image, plane)) or not self.has_adjacent_channels:
            return None
        return Matrices(*self[:4], pixels.size, self.shape.channel, pixels.strides[0], self.strides.channel)

    def as_planes(self) -> Matrices | None:
        """For each image a matrix with a row for each channel, if the strides allow it."""
        shape, strides = self.shape, self.strides
        if not (plane := try_merging(Axis(shape.row, (strides.row,)), Axis(shape.pixel, (strides.pixel,)))):
            return None
        return Matrices(
            *self[:4], shape.channel, plane.size, strides.channel, plane.strides[0], (strides.image, 0)
        )
