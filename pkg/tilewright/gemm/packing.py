"""Copies between an array of any strides and a dense one in the workspace: templates/gemm/packing.

The words are a convolution's. To them, a batch of matrices is images whose pixels are the matrices' rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.cost import CONSTANTS, SCHEDULERS
from tilewright.core.kernel import AuxiliaryKernel, Launch
from tilewright.core.layout import Layout
from tilewright.core.tile import VECTOR_BYTES, WARP_THREADS, ceil_div, round_up
from tilewright.hardware import MMA_SYNC, Gpu

# Kernels count an array's chunks of 16 bytes in 32 bits.
MAX_BYTES = MAX_EXTENT * VECTOR_BYTES
# The chunks at both ends of a run are copied byte by byte, so only a long run is worth realigning.
SHORTEST_RUN_BYTES = 512
SECTOR_BYTES = 32


class PackLoads(IntEnum):
    """What a thread loads at a time."""

    BYTES = 1
    HALVES = 2
    WORDS = 4
    VECTORS = 16  # the two aligned ones that a chunk straddles


# Of a thread for each chunk, counted in the disassembly.
INSTRUCTIONS = {PackLoads.BYTES: 370, PackLoads.HALVES: 200, PackLoads.WORDS: 130, PackLoads.VECTORS: 80}


class Packing(NamedTuple):
    """An array of any strides, and its channels-last copy in the workspace, whose gaps hold zeros."""

    name: str
    strided: Address
    layout: Layout  # images, rows, pixels and channels
    packed: Address
    pixel_elements: int
    row_elements: int  # they make whole chunks
    left: int = 0  # pixels of zeros before each row's first

    @property
    def packed_bytes(self) -> int:
        return self.layout.shape[0] * self.layout.shape[1] * self.row_elements * self.layout.dtype.size

    @property
    def has_adjacent_channels(self) -> bool:
        return self.layout.shape[3] == 1 or self.layout.strides[3] == 1

    @property
    def fits(self) -> bool:
        """Whether the kernel's 32-bit counts reach all of it."""
        return self.packed_bytes <= MAX_BYTES and self.row_elements <= MAX_EXTENT and self.turns <= 1 << 32

    @property
    def pixel_chunks(self) -> int:
        return ceil_div(self.pixel_elements * self.layout.dtype.size, VECTOR_BYTES)

    @property
    def turns(self) -> int:
        """One for each chunk of whole runs of pixels, though the last run may have fewer."""
        return round_up(self.packed_bytes // VECTOR_BYTES, Pack.run_pixels * self.pixel_chunks)

    @property
    def loads(self) -> PackLoads:
        size = self.layout.dtype.size
        is_long_run = self.has_adjacent_channels and self.layout.shape[3] * size >= SHORTEST_RUN_BYTES
        as_bytes = self.pixel_elements * size % VECTOR_BYTES == 0 and self.row_elements * size <= MAX_EXTENT
        return PackLoads.VECTORS if is_long_run and as_bytes else PackLoads(size)

    @property
    def sector_bytes(self) -> int:
        """What DRAM moves of the strided array: whole sectors, though it takes only every few elements."""
        axes = [
            (size, abs(stride))
            for size, stride in zip(self.layout.shape, self.layout.strides, strict=True)
            if stride
        ]
        step = min((stride for size, stride in axes if size > 1), default=1) * self.layout.dtype.size
        return math.prod(size for size, _ in axes) * min(step, SECTOR_BYTES)


def packing_seconds(packings: Sequence[Packing], gpu: Gpu) -> float:
    """Of one launch. A copy that stays in L2 need not reach DRAM before the next kernel has read it."""
    if not packings:
        return 0
    constants, family = CONSTANTS[MMA_SYNC], CONSTANTS[gpu.family]
    read, written = sum(one.sector_bytes for one in packings), sum(one.packed_bytes for one in packings)
    stays = written <= gpu.l2_bytes * constants.usable_l2
    instructions = sum(INSTRUCTIONS[one.loads] * one.packed_bytes for one in packings) / VECTOR_BYTES
    return constants.auxiliary_seconds + max(
        (read if stays else read + written) / family.dram_bandwidth(gpu),
        (read + written) / constants.l2_bandwidth(gpu),
        instructions / WARP_THREADS / (SCHEDULERS * gpu.sms * gpu.clock),
    )


@dataclass(frozen=True)
class PackingArguments(Arguments):
    strided: Address
    image_bytes: Int64
    row_bytes: Int64
    pixel_bytes: Int64
    channel_bytes: Int64
    width: int
    channels: int
    packed: Address
    chunks: int
    left: int
    height: FastDivmod
    row_chunks: FastDivmod
    pixel_chunks: FastDivmod
    pixel_elements: FastDivmod
    loads: PackLoads


@dataclass(frozen=True)
class PackArguments(Arguments):
    """Both operands of a product take one launch."""

    first: PackingArguments
    second: PackingArguments  # of the blocks after `first_blocks`, if there are any
    first_blocks: int


@dataclass(frozen=True)
class Pack(AuxiliaryKernel):
    op = "matmul"
    template = "gemm/packing/pack.cu.j2"
    arguments = PackArguments
    thread_chunks = 4
    run_pixels = 16  # which fill a sector of a 16-bit plane

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_{type(self).__name__.lower()}"

    def copying(self, packings: Sequence[Packing]) -> list[Launch]:
        """One launch for up to two, and none for none."""
        if not packings:
            return []
        copies = [self._arguments(packing) for packing in packings]
        blocks = [ceil_div(packing.turns, self.threads * self.thread_chunks) for packing in packings]
        return [Launch(self, PackArguments(copies[0], copies[-1], blocks[0]), sum(blocks))]

    def _loads(self, packing: Packing) -> PackLoads:
        return packing.loads

    def _arguments(self, packing: Packing) -> PackingArguments:
        size, loads = packing.layout.dtype.size, self._loads(packing)
        _, height, width, channels = packing.layout.shape
        image, row, pixel, channel = (Int64(stride * size) for stride in packing.layout.strides)
        pixel_elements = packing.pixel_elements
        if loads is PackLoads.VECTORS:  # which sees only bytes
            channels, pixel_elements, channel = channels * size, pixel_elements * size, Int64(1)
        return PackingArguments(
            strided=packing.strided,
            image_bytes=image,
            row_bytes=row,
            pixel_bytes=pixel,
            channel_bytes=channel,
            width=width,
            channels=channels,
            packed=packing.packed,
            chunks=packing.packed_bytes // VECTOR_BYTES,
            left=packing.left,
            height=FastDivmod.of(height),
            row_chunks=FastDivmod.of(packing.row_elements * size // VECTOR_BYTES),
            pixel_chunks=FastDivmod.of(packing.pixel_chunks),
            pixel_elements=FastDivmod.of(pixel_elements),
            loads=loads,
        )


@dataclass(frozen=True)
class Unpack(Pack):
    """The way back, for a convolution's 16-bit result."""

    op = "conv2d"
    template = "gemm/packing/unpack.cu.j2"

    def _loads(self, packing: Packing) -> PackLoads:
        return PackLoads.HALVES
