"""The two kernels behind TensorMap.load and TensorMap.store. One block moves one box, of any kind."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from tilewright.core import map_rules
from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64, MapSpec
from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.map_rules import MAX_RANK
from tilewright.core.tile import VECTOR_BYTES, ceil_div, round_up
from tilewright.hardware import Gpu
from tilewright.ops.tensor_map.boxes import Box, BoxProblem

OUTER_AXES = MAX_RANK - 1


@dataclass(frozen=True)
class BoxArguments(Arguments):
    map: MapSpec
    form: int  # one bit, which picks the instruction
    at: Annotated[Sequence[int], MAX_RANK]
    tile: Address
    chunks: int  # in shared memory, with the padding of narrow rows
    pitch: FastDivmod
    row_chunks: int
    swizzle_mask: int

    @classmethod
    def of(cls, problem: BoxProblem, form: int) -> BoxArguments:
        spec = problem.box.spec
        rows, row_bytes, pitch = _rows(problem.box)
        return cls(
            map=spec._replace(address=problem.array),
            form=1 << form,
            at=problem.box.at,
            tile=Address(problem.tile.slot),
            chunks=rows * pitch // VECTOR_BYTES,
            pitch=FastDivmod.of(pitch // VECTOR_BYTES),
            row_chunks=row_bytes // VECTOR_BYTES,
            swizzle_mask=max(spec.swizzle_bytes // VECTOR_BYTES - 1, 0),
        )


@dataclass(frozen=True)
class LoadArguments(Arguments):
    box: BoxArguments
    bytes: int
    offsets: Annotated[Sequence[int], MAX_RANK - 2]


@dataclass(frozen=True)
class TailArguments(Arguments):
    """The part of a chunk that ends each row. Threads store it, since TMA may write a whole chunk."""

    address: Address  # of the tail of the box's first row
    chunk: int
    bytes: int
    strides: Annotated[Sequence[Int64], OUTER_AXES]
    inside: Annotated[Sequence[int], OUTER_AXES]  # how much of the tile lies in the array


@dataclass(frozen=True)
class StoreArguments(Arguments):
    box: BoxArguments
    tail: TailArguments
    element_bytes: FastDivmod
    sizes: Annotated[Sequence[FastDivmod], OUTER_AXES]
    strides: Annotated[Sequence[Int64], MAX_RANK]  # of the tile, in bytes


def _with_unit_axes(sizes: Sequence[int]) -> list[int]:
    return [*sizes, *[1] * (OUTER_AXES - len(sizes))]


def _rows(box: Box) -> tuple[int, int, int]:
    """Their number, and their length and pitch in bytes. A narrow one takes the swizzle's whole width."""
    *outer, inner = box.shape
    row_bytes = inner * box.spec.element_bytes
    return (
        math.prod(outer),
        row_bytes,
        max(row_bytes, 0 if box.spec.interleave_bytes else box.spec.swizzle_bytes),
    )


@dataclass(frozen=True)
class BoxKernel(Kernel[BoxProblem]):
    op = "tensor_map"
    tma = async_copy = True
    stores: ClassVar[bool]

    @property
    def name(self) -> str:
        return f"tensor_map_{self.arch.short}_{'store' if self.stores else 'load'}"

    @property
    def threads(self) -> int:
        return 128

    @property
    def shared_bytes(self) -> int:
        return self.arch.shared_bytes

    @property
    def box_bytes(self) -> int:
        """All but the barrier's chunk."""
        return self.shared_bytes - VECTOR_BYTES

    def violations(self) -> Iterator[str]:
        if not map_rules.has_mode(self.arch.capability, "tiled"):
            yield f"{self.arch} has no TMA"

    def refusals(self, problem: BoxProblem) -> Iterator[str]:
        if problem.stores != self.stores:
            yield "it copies in the other direction"
        rows, _, pitch = _rows(problem.box)
        if (
            nbytes := round_up(rows * pitch, problem.box.spec.swizzle_bytes or VECTOR_BYTES)
        ) > self.box_bytes:
            yield f"the box takes {nbytes} bytes of shared memory, and at most {self.box_bytes} fit"

    def cost(self, problem: BoxProblem, gpu: Gpu) -> Cost:
        return Cost(CONSTANTS[gpu.family].launch_seconds, 1 / gpu.sms, "launch")


@dataclass(frozen=True)
class BoxLoad(BoxKernel):
    template = "tensor_map/load.cu.j2"
    arguments = LoadArguments
    stores = False

    @property
    def forms(self) -> list[tuple[str, int]]:
        """Each mode of this architecture, with each of its ranks."""
        modes = (mode for mode in map_rules.NEEDS if map_rules.has_mode(self.arch.capability, mode))
        return [(mode, rank) for mode in modes for rank in range(1 if mode == "tiled" else 3, MAX_RANK + 1)]

    def refusals(self, problem: BoxProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        if not map_rules.has_mode(self.arch.capability, problem.box.spec.mode):
            yield f"it is built for {self.arch}, and {map_rules.NEEDS[problem.box.spec.mode]}"

    def launches(self, problem: BoxProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        box = BoxArguments.of(problem, self.forms.index((problem.box.spec.mode, len(problem.box.at))))
        return [Launch(self, LoadArguments(box, problem.nbytes, problem.box.offsets), 1)]


@dataclass(frozen=True)
class BoxStore(BoxKernel):
    template = "tensor_map/store.cu.j2"
    arguments = StoreArguments
    stores = True
    ranks = range(1, MAX_RANK + 1)

    def launches(self, problem: BoxProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        box, tile = BoxArguments.of(problem, self.ranks.index(len(problem.box.at))), problem.tile.layout
        spec = box.map
        chunks, tail_bytes = divmod(
            spec.extents[0] * (spec.interleave_bytes or spec.element_bytes), VECTOR_BYTES
        )
        # The map ends with a row's last whole chunk, and without any there is nothing for TMA to do.
        if not chunks:
            box = replace(box, form=0)
        elif tail_bytes:
            extents = (chunks * VECTOR_BYTES // spec.element_bytes, *spec.extents[1:])
            box = replace(box, map=spec._replace(extents=extents))
        arguments = StoreArguments(
            box,
            _tail(spec, box.at, chunks, tail_bytes),
            element_bytes=FastDivmod.of(spec.element_bytes),
            sizes=[FastDivmod.of(size) for size in _with_unit_axes(tile.shape[-2::-1])],
            strides=[Int64(stride) for stride in reversed(tile.byte_strides)],
        )
        return [Launch(self, arguments, 1)]


def _tail(spec: MapSpec, at: Sequence[int], chunks: int, tail_bytes: int) -> TailArguments:
    outer = list(zip(at[1:], spec.extents[1:], spec.byte_strides, spec.element_strides[1:], strict=True))
    inside = [min(max(ceil_div(size - first, step), 0), map_rules.MAX_BOX) for first, size, _, step in outer]
    first_row = sum(first * stride for first, _, stride, _ in outer) if all(inside) else 0
    return TailArguments(
        address=spec.address.plus(first_row + chunks * VECTOR_BYTES),
        chunk=min(max(chunks - at[0] * spec.element_bytes // VECTOR_BYTES, -1), map_rules.MAX_BOX),
        bytes=tail_bytes,
        strides=[Int64(stride * step) for _, _, stride, step in outer],
        inside=_with_unit_axes(inside),
    )
