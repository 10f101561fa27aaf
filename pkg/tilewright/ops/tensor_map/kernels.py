"""The two kernels behind TensorMap.load and TensorMap.store. One block moves one box, of any kind."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from tilewright.core import map_rules
from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64, MapSpec
from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.map_rules import MAX_RANK
from tilewright.core.tile import VECTOR_BYTES, ceil_div, round_up
from tilewright.hardware import Gpu
from tilewright.ops.tensor_map.boxes import Box, BoxProblem

T = TypeVar("T")


@dataclass(frozen=True)
class BoxArguments(Arguments):
    map: MapSpec
    form: int  # one bit, which picks the instruction
    at0: int
    at1: int
    at2: int
    at3: int
    at4: int
    tile: Address
    chunks: int  # in shared memory, with the padding of narrow rows
    pitch: FastDivmod
    row_chunks: int
    swizzle_mask: int


@dataclass(frozen=True)
class LoadArguments(BoxArguments):
    bytes: int
    offset0: int
    offset1: int
    offset2: int


@dataclass(frozen=True)
class StoreArguments(BoxArguments):
    element_bytes: FastDivmod
    size1: FastDivmod
    size2: FastDivmod
    size3: FastDivmod
    size4: FastDivmod
    stride0: Int64  # of the tile, in bytes
    stride1: Int64
    stride2: Int64
    stride3: Int64
    stride4: Int64
    tail: Address  # in the array: the part of a chunk that ends the box's first row
    tail_chunk: int
    tail_bytes: int
    tail_stride1: Int64
    tail_stride2: Int64
    tail_stride3: Int64
    tail_stride4: Int64
    inside1: int  # how much of the tile lies in the array
    inside2: int
    inside3: int
    inside4: int


def _numbered(name: str, values: Sequence[T], spare: T, first: int = 0, end: int = MAX_RANK) -> dict[str, T]:
    padded = [*values, *[spare] * end]
    return {f"{name}{axis}": value for axis, value in zip(range(first, end), padded, strict=False)}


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

    def _common(self, problem: BoxProblem) -> dict[str, Any]:
        spec = problem.box.spec
        rows, row_bytes, pitch = _rows(problem.box)
        return {
            "map": spec._replace(address=problem.array),
            **_numbered("at", problem.box.at, 0),
            "tile": Address(problem.tile.slot),
            "chunks": rows * pitch // VECTOR_BYTES,
            "pitch": FastDivmod.of(pitch // VECTOR_BYTES),
            "row_chunks": row_bytes // VECTOR_BYTES,
            "swizzle_mask": max(spec.swizzle_bytes // VECTOR_BYTES - 1, 0),
        }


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
        box = problem.box
        form = 1 << self.forms.index((box.spec.mode, len(box.at)))
        offsets: dict[str, Any] = _numbered("offset", box.offsets, 0, end=MAX_RANK - 2)
        return [
            Launch(
                self, LoadArguments(**self._common(problem), form=form, bytes=problem.nbytes, **offsets), 1
            )
        ]


@dataclass(frozen=True)
class BoxStore(BoxKernel):
    template = "tensor_map/store.cu.j2"
    arguments = StoreArguments
    stores = True
    ranks = range(1, MAX_RANK + 1)

    def launches(self, problem: BoxProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        box, tile = problem.box, problem.tile.layout
        fields = {
            **self._common(problem),
            "form": 1 << self.ranks.index(len(box.at)),
            "element_bytes": FastDivmod.of(box.spec.element_bytes),
            **_numbered(
                "size", [FastDivmod.of(size) for size in tile.shape[-2::-1]], FastDivmod.of(1), first=1
            ),
            **_numbered("stride", tile.byte_strides[::-1], 0),
        }
        return [Launch(self, StoreArguments(**fields | _tails(fields["map"], box.at)), 1)]


def _tails(spec: MapSpec, at: tuple[int, ...]) -> dict[str, Any]:
    """Gives the threads each row's last, partial chunk: TMA may write a whole one."""
    chunks, tail_bytes = divmod(spec.extents[0] * (spec.interleave_bytes or spec.element_bytes), VECTOR_BYTES)
    outer = list(zip(at[1:], spec.extents[1:], spec.byte_strides, spec.element_strides[1:], strict=True))
    inside = [min(max(ceil_div(size - first, step), 0), map_rules.MAX_BOX) for first, size, _, step in outer]
    first_row = sum(first * stride for first, _, stride, _ in outer) if all(inside) else 0
    fields: dict[str, Any] = {
        "tail": spec.address.plus(first_row + chunks * VECTOR_BYTES),
        "tail_chunk": min(max(chunks - at[0] * spec.element_bytes // VECTOR_BYTES, -1), map_rules.MAX_BOX),
        "tail_bytes": tail_bytes,
        **_numbered("tail_stride", [stride * step for _, _, stride, step in outer], 0, first=1),
        **_numbered("inside", inside, 1, first=1),
    }
    if not chunks:
        fields["form"] = 0
    elif tail_bytes:
        fields["map"] = spec._replace(
            extents=(chunks * VECTOR_BYTES // spec.element_bytes, *spec.extents[1:])
        )
    return fields
