"""A convolution as its kernels take it, and the views and copies that bring any operands into that form."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from tilewright.core.checks import MAX_EXTENT
from tilewright.core.kernel import Workspace
from tilewright.core.layout import WIDEST_ALIGNMENT, Layout
from tilewright.core.matrices import Matrices
from tilewright.errors import UnsupportedError
from tilewright.gemm.packing import MAX_BYTES, Packing
from tilewright.gemm.problem import MatmulProblem
from tilewright.ops.conv2d.images import CHUNK, Axes, Images, Sweep


@dataclass(frozen=True)
class ConvProblem:
    """out = activation(windows @ filters.T + bias), with a row of `out` and of the windows for each pixel.

    x has chunks. The filters are dense, but for zeros that fill each tap's channels up to whole chunks.
    """

    x: Images
    filters: Images
    out: Matrices
    bias: Matrices | None
    down: Sweep
    across: Sweep
    activation: str | None
    flops: int
    nbytes: int
    packings: tuple[Packing, ...]  # which make x and the filters first
    unpackings: tuple[Packing, ...]  # one, if it must take `out` to the caller's array

    op = "conv2d"

    def __hash__(self) -> int:
        """Each variant looks up its implicit GEMM by this, and hashing every field would take longer."""
        return hash((self.flops, self.nbytes))

    @property
    def a(self) -> Images:
        return self.x

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @functools.cached_property
    def x_bytes(self) -> int:
        """That the windows reach: they may overlap in memory, or skip pixels."""
        return min(
            self.x.layout.span[1], self.out.rows * self.taps * self.x.shape.channel * self.x.dtype.size
        )

    @property
    def key(self) -> str:
        fused = "+bias" * (self.bias is not None) + (f"+{self.activation}" if self.activation else "")
        copies = (*self.packings, *self.unpackings)
        packed = "".join(
            f" {one.name}={'pixels' if one.has_adjacent_channels else 'planes'}" for one in copies
        )
        sizes = "x".join(map(str, (*self.x.shape, self.out.cols)))
        geometry = f"{sizes} {self.down} {self.across}"
        return f"{self.op}{fused} {self.x.dtype} {geometry} c={self.out.layout_key}{packed}"


def as_plain_matmul(
    x: Images, filters: Images, out: Images, bias: Matrices | None, activation: str | None
) -> MatmulProblem | None:
    """For a filter of one tap that meets every pixel, if no operand would keep it from the fast kernels."""

    def are_fast(*operands: Matrices) -> bool:
        return all(
            one.has_vectors and 0 < one.cols <= one.row_stride and one.cols % CHUNK == 0 for one in operands
        )

    if not (weights := filters.as_rows()):
        return None
    if (rows := x.as_rows()) and (result := out.as_rows()) and are_fast(rows, weights):
        return MatmulProblem(rows, weights, result, bias, (1, 1), activation, "strict")
    # Here the filters are the rows of each image's result, and a matmul has a bias only for columns.
    if (
        not bias
        and (planes := x.as_planes())
        and (result := out.as_planes())
        and are_fast(planes, weights, result)
    ):
        return MatmulProblem(
            weights, planes.transposed, result, None, (x.shape.image, 1), activation, "strict"
        )
    return None


def as_implicit_matmul(
    x: Images,
    filters: Images,
    out: Images,
    bias: Matrices | None,
    activation: str | None,
    sweeps: tuple[Sweep, Sweep],
    scratch: Workspace,
) -> ConvProblem:
    down, across = sweeps
    flops = 2 * math.prod(out.shape) * math.prod(filters.shape[1:])
    nbytes = min(x.nbytes, flops // out.shape.channel) + filters.nbytes + out.nbytes
    packer = _Packer(scratch)
    if pitch := _pitch_to_merge_taps(x.shape.channel, across):
        x = packer.merged(x, across, pitch, as_filters=False)
        filters = packer.merged(filters, Sweep(across.taps, outputs=1), pitch, as_filters=True)
        across = Sweep(1, across.outputs)
        x, down = _in_bands(x, down)
    else:
        x = x if _suits_loaders(x) and not x.layout.may_overlap_itself() else packer.packed(x)
        filters = filters if _is_flat(filters) else packer.packed(filters)

    rows, unpackings = out.as_rows(), []
    if not rows:
        unpacking, packed = _reserve(scratch, out)
        rows, unpackings = packed.as_rows(), [unpacking]
    assert rows
    copies = tuple(packer.packings), tuple(unpackings)
    return ConvProblem(x, filters, rows, bias, down, across, activation, flops, nbytes, *copies)


def _whole_chunks(elements: int) -> int:
    return max(CHUNK, -(-elements // CHUNK) * CHUNK)


def _suits_loaders(x: Images) -> bool:
    return x.has_chunks and x.layout.span[1] <= MAX_BYTES


def _is_flat(filters: Images) -> bool:
    dense = Layout.dense(filters.dtype, filters.shape)
    return filters.has_chunks and filters.shape.channel % CHUNK == 0 and filters.layout.serves_as(dense)


def _pitch_to_merge_taps(channels: int, across: Sweep) -> int | None:
    """A stem's three channels would leave most of each chunk empty. But a filter's row meets pixels that lie
    side by side, and those can be the channels of a single tap, provided that it starts on a chunk.

    Gives the elements from pixel to pixel with which each does, if that saves work.
    """
    unit = CHUNK // math.gcd(CHUNK, across.stride)
    pitch = -(-channels // unit) * unit
    saves = _whole_chunks(across.taps * pitch) < across.taps * CHUNK
    # The padding is then stored, so it must be small.
    return pitch if saves and across.dilation == 1 and across.before < across.taps else None


def _in_bands(x: Images, down: Sweep) -> tuple[Images, Sweep]:
    """A ViT's patch embedding strides further than TMA can. As an image, a row of patches needs no stride."""
    images, _, width, channels = x.shape
    band_stride = down.stride * x.strides.row
    tiles_evenly = images == 1 or x.strides.image == down.outputs * band_stride
    if down.stride <= down.reach or down.is_padded or not tiles_evenly:
        return x, down
    shape = Axes(images * down.outputs, down.reach + 1, width, channels)
    return x.viewed(shape, x.strides._replace(image=band_stride)), down._replace(stride=1, outputs=1)


class _Packer:
    def __init__(self, scratch: Workspace) -> None:
        self._scratch = scratch
        self.packings: list[Packing] = []

    def packed(self, images: Images, pitch: int = 0, width: int = 0, left: int = 0) -> Images:
        packing, packed = _reserve(self._scratch, images, pitch, width, left)
        self.packings.append(packing)
        return packed

    def merged(self, images: Images, across: Sweep, pitch: int, as_filters: bool) -> Images:
        """A view in which each pixel is all that a filter's row meets at one place. Nothing is duplicated."""

        def windows(of: Images) -> Images:
            shape = of.shape._replace(pixel=across.outputs, channel=across.taps * pitch)
            return of.viewed(shape, of.strides._replace(pixel=across.stride * pitch, channel=1))

        has_no_gaps = images.has_adjacent_channels and images.shape.channel == images.strides.pixel == pitch
        if (
            has_no_gaps
            and not across.is_padded
            and (_is_flat if as_filters else _suits_loaders)(windows(images))
        ):
            return windows(images)
        width = (across.outputs - 1) * across.stride + across.taps
        return windows(self.packed(images, pitch, width, across.before))


def _reserve(
    scratch: Workspace, images: Images, pitch: int = 0, width: int = 0, left: int = 0
) -> tuple[Packing, Images]:
    """By default each pixel takes whole chunks, and each row keeps its width."""
    pitch = pitch or _whole_chunks(images.shape.channel)
    shape = images.shape._replace(pixel=width or images.shape.pixel, channel=images.shape.channel or pitch)
    row_elements = _whole_chunks(shape.pixel * pitch)
    nbytes = shape.image * shape.row * row_elements * images.dtype.size
    if nbytes > MAX_BYTES or row_elements > MAX_EXTENT:
        raise UnsupportedError(
            f"{images.name} must be packed channels-last, into {nbytes} bytes with {row_elements} elements "
            f"in each row of an image; the limits are {MAX_BYTES} and {MAX_EXTENT}: split it"
        )
    copy = images._replace(address=scratch.reserve(nbytes), alignment=WIDEST_ALIGNMENT)
    packing = Packing(images.name, images.address, images.layout, copy.address, pitch, row_elements, left)
    return packing, copy.viewed(shape, Axes(shape.row * row_elements, row_elements, pitch, 1))
