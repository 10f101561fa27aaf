"""The copies to channels-last and back: templates/conv2d/pack.cu.j2 and unpack.cu.j2."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64
from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import AuxiliaryKernel, Launch
from tilewright.core.tile import ceil_div, round_up
from tilewright.hardware import MMA_SYNC, Gpu
from tilewright.ops.conv2d.images import CHUNK
from tilewright.ops.conv2d.problem import Packing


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


def packing_seconds(packing: Packing, gpu: Gpu) -> float:
    moved = packing.strided.nbytes + packing.chunks * CHUNK * packing.packed.dtype.size
    plain_loads = CONSTANTS[MMA_SYNC]
    return plain_loads.auxiliary_seconds + moved / plain_loads.dram_bandwidth(gpu)


@dataclass(frozen=True)
class Pack(AuxiliaryKernel):
    op = "conv2d"
    template = "conv2d/pack.cu.j2"
    arguments = PackingArguments
    thread_chunks = 4
    run_pixels = 16  # which fill a sector of a plane

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_{type(self).__name__.lower()}"

    def copying(self, packing: Packing) -> Launch:
        strided = packing.strided
        image, row, pixel, channel = (Int64(stride * strided.dtype.size) for stride in strided.strides)
        pixel_chunks = ceil_div(packing.pixel_elements, CHUNK)
        arguments = PackingArguments(
            strided=strided.address,
            image_bytes=image,
            row_bytes=row,
            pixel_bytes=pixel,
            channel_bytes=channel,
            width=strided.shape.pixel,
            channels=strided.shape.channel,
            packed=packing.packed.address,
            chunks=packing.chunks,
            left=packing.left,
            height=FastDivmod.of(strided.shape.row),
            row_chunks=FastDivmod.of(packing.row_elements // CHUNK),
            pixel_chunks=FastDivmod.of(pixel_chunks),
            pixel_elements=FastDivmod.of(packing.pixel_elements),
        )
        turns = round_up(packing.chunks, self.run_pixels * pixel_chunks)
        return Launch(self, arguments, ceil_div(turns, self.threads * self.thread_chunks))


@dataclass(frozen=True)
class Unpack(Pack):
    template = "conv2d/unpack.cu.j2"
