"""The two loaders of windows: templates/conv2d/im2col_loader.cuh and gather_loader.cuh."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright.core import map_rules
from tilewright.core.arguments import Address, Arguments, FastDivmod, Im2col, MapSpec, Pair
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.matrices import Matrices, Strided
from tilewright.core.tile import VECTOR_BYTES, Tile, round_up
from tilewright.gemm.kernel import Gemm, Loader
from tilewright.gemm.loaders import LOADERS
from tilewright.gemm.mma_sync_cost import Block
from tilewright.gemm.problem import MatmulProblem
from tilewright.ops.conv2d.images import CHUNK, Images
from tilewright.ops.conv2d.problem import ConvProblem

# For each row that a thread gathers: its window's place in x, its row and its column.
ROW_REGISTERS = 3
# In each k-block: a row's address, two bounds and size; and the tap and channel that all rows share.
ROW_INSTRUCTIONS, TAP_INSTRUCTIONS = 8, 16


@dataclass(frozen=True)
class ImplicitGemm(MatmulProblem):
    """The product of the windows and the filters, as if both were stored. DRAM only gives x, though.

    K runs over a filter's rows, its columns, and each tap's channels, which are cut into whole pieces.
    """

    conv: ConvProblem
    tap_pieces: int

    @staticmethod
    @functools.lru_cache(maxsize=4)
    def of(conv: ConvProblem, piece_channels: int) -> ImplicitGemm:
        channels = round_up(conv.x.shape.channel, piece_channels)
        k = conv.taps * channels
        a, b = (
            Matrices(*conv.x[:4], conv.out.rows, k, k, 1),
            Matrices(*conv.filters[:4], conv.out.cols, k, k, 1),
        )
        return ImplicitGemm(
            a, b, conv.out, conv.bias, (1, 1), conv.activation, "strict", conv, channels // piece_channels
        )

    @functools.cached_property
    def operand_bytes(self) -> tuple[int, ...]:
        return self.conv.x_bytes, self.b.nbytes(self.batches), self.c.nbytes(self.batches)


@dataclass(frozen=True)
class WindowArguments(Arguments):
    """See window.cuh. Each pair is across, then down."""

    out_width: FastDivmod
    out_height: FastDivmod
    stride: Pair
    padding: Pair
    dilation: Pair
    filter_width: FastDivmod
    tap_pieces: FastDivmod

    @classmethod
    def of(cls, problem: ImplicitGemm) -> WindowArguments:
        across, down = problem.conv.across, problem.conv.down
        return cls(
            out_width=FastDivmod.of(across.outputs),
            out_height=FastDivmod.of(down.outputs),
            stride=Pair(across.stride, down.stride),
            padding=Pair(across.before, down.before),
            dilation=Pair(across.dilation, down.dilation),
            filter_width=FastDivmod.of(across.taps),
            tap_pieces=FastDivmod.of(problem.tap_pieces),
        )


@dataclass(frozen=True)
class GatherArguments(Arguments):
    x: Address
    b: Strided
    window: WindowArguments
    image_size: Pair
    image_chunks: int
    row_chunks: int
    pixel_chunks: int
    channel_bytes: int  # of a pixel's channels together


@dataclass(frozen=True)
class Im2colArguments(Arguments):
    a: MapSpec
    b: MapSpec
    window: WindowArguments


class WindowLoader(Loader):
    @abstractmethod
    def piece_channels(self, gemm: Gemm) -> int: ...

    def violations(self, gemm: Gemm) -> Iterable[str]:
        return LOADERS[self.loads].violations(gemm)

    def refusals(self, gemm: Gemm, problem: ImplicitGemm) -> Iterator[str]:
        if problem.a.cols > MAX_EXTENT:
            yield "a window has 2^31 elements or more"
        if gemm.tma:
            yield from im2col_refusals(problem.conv)


class GatherLoader(WindowLoader):
    """It takes any geometry, and a k-block may span several taps, so few channels waste nothing."""

    loads, layout_name, arguments = "cp", "gather", GatherArguments

    def piece_channels(self, gemm: Gemm) -> int:
        return CHUNK

    def cost_terms(self, gemm: Gemm, terms: Block) -> Block:
        rows = gemm.mainloop.a.nbytes // VECTOR_BYTES // gemm.threads
        return terms._replace(
            # The first four rows fit in the registers that a dense copy has.
            math_registers=terms.math_registers + ROW_REGISTERS * max(rows - 4, 0),
            instructions=terms.instructions + TAP_INSTRUCTIONS + ROW_INSTRUCTIONS * rows,
        )

    def values(self, gemm: Gemm, problem: ImplicitGemm) -> GatherArguments:
        x = problem.conv.x
        return GatherArguments(
            x.address,
            Strided.of(problem.b),
            WindowArguments.of(problem),
            image_size=Pair(x.shape.pixel, x.shape.row),
            image_chunks=x.strides.image // CHUNK,
            row_chunks=x.strides.row // CHUNK,
            pixel_chunks=x.strides.pixel // CHUNK,
            channel_bytes=x.shape.channel * x.dtype.size,
        )


class Im2colLoader(WindowLoader):
    """A k-block is one TMA box of one tap."""

    loads, layout_name, arguments = "tma", "im2col", Im2colArguments

    def piece_channels(self, gemm: Gemm) -> int:
        return int(gemm.tile_k)

    def values(self, gemm: Gemm, problem: ImplicitGemm) -> Im2colArguments:
        filters, loop = problem.conv.filters, gemm.mainloop
        shape, strides = filters.shape, filters.strides
        taps = Matrices(
            *filters[:4], shape.image, shape.channel, strides.image, 1, (strides.pixel, strides.row)
        )
        maps = _im2col_map(problem.conv, loop.a), loop.b.tensor_map(taps, (shape.pixel, shape.row))
        return Im2colArguments(*maps, WindowArguments.of(problem))


def _byte_strides(x: Images) -> tuple[int, ...]:
    """Innermost first. An axis of one element still needs a stride that the driver accepts."""
    spare = round_up(x.layout.span[1], CHUNK * x.dtype.size)
    return tuple(stride * x.dtype.size or spare for stride in x.strides[2::-1])


def _im2col_map(problem: ConvProblem, tile: Tile) -> MapSpec:
    """The bounding box holds the places of a filter's first tap."""
    x, across, down = problem.x, problem.across, problem.down
    corners = Im2col((-across.before, -down.before), (across.after - across.reach, down.after - down.reach))
    return MapSpec(
        x.address,
        x.dtype.size,
        x.shape[::-1],
        _byte_strides(x),
        (tile.cols, tile.rows),
        tile.swizzle_bytes,
        element_strides=(1, across.stride, down.stride, 1),
        im2col=corners,
    )


@functools.lru_cache(maxsize=4)
def im2col_refusals(problem: ConvProblem) -> tuple[str, ...]:
    """They are the same for every tile that can be built."""
    reasons = list(map_rules.violations(_im2col_map(problem, Tile(problem.x.dtype, 64, 64))))
    reach, most = max(problem.across.reach, problem.down.reach), map_rules.most_offset(4)
    if reach > most:
        reasons.append(f"the filter's last tap is {reach} pixels from its first, and TMA reaches {most}")
    if problem.x.layout.may_overlap_itself():
        reasons.append("its merged taps overlap in memory, which a tensor map's strides must not")
    return tuple(reasons)
