"""The host's half of the three loaders of mma_sync_loop.cuh: what each can address, and its arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tilewright.core.arguments import Address, Arguments, Int64, MapSpec, Pair
from tilewright.core.matrices import Matrices
from tilewright.core.tile import VECTOR_BYTES, WARP_THREADS, OperandTile, tma_refusals
from tilewright.hardware import Arch


@dataclass(frozen=True)
class PointerArguments(Arguments):
    k: int
    a: Address
    a_mn_bytes: Int64
    a_k_bytes: Int64
    a_inner_bytes: Int64
    a_outer_bytes: Int64
    b: Address
    b_mn_bytes: Int64
    b_k_bytes: Int64
    b_inner_bytes: Int64
    b_outer_bytes: Int64


@dataclass(frozen=True)
class MapArguments(Arguments):
    a: MapSpec
    a_batches: Pair
    b: MapSpec
    b_batches: Pair


class Traffic(NamedTuple):
    """What loading one tile asks of an SM."""

    loads: float  # instructions, of whole warps
    passed_bytes: float  # through shared memory and L1, which are one memory
    stalls: float  # round trips to L2 for which the warps stand still


class Loader(ABC):
    type: ClassVar[str]
    header: ClassVar[str]
    arguments: ClassVar[Any] = PointerArguments
    barrier_bytes = 0  # for each stage

    def violations(self, arch: Arch, tile: OperandTile, threads: int) -> Iterator[str]:
        lines = threads * VECTOR_BYTES // tile.swizzle_bytes
        is_even = tile.nbytes % (threads * VECTOR_BYTES) == 0 and not max(lines, tile.rows) % min(
            lines, tile.rows
        )
        if not is_even or lines % 8:
            yield f"{threads} threads do not share {tile.rows} rows evenly, in multiples of eight"

    @abstractmethod
    def refusals(self, stored: Matrices) -> Iterator[str]: ...

    @abstractmethod
    def traffic(self, tile: OperandTile, operand: Matrices) -> Traffic: ...

    def values(
        self, name: str, tile: OperandTile, operand: Matrices, batches: tuple[int, int]
    ) -> dict[str, Any]:
        """The arguments for the operand `name`."""
        strides = (operand.row_stride, operand.col_stride, *operand.batch_strides)
        axes = zip(("mn", "k", "inner", "outer"), strides, strict=True)
        byte_strides = {f"{name}_{axis}_bytes": stride * operand.dtype.size for axis, stride in axes}
        return {name: operand.address, "k": operand.cols, **byte_strides}


class RegisterLoader(Loader):
    type, header = "RegisterLoader", "registers.cuh"

    def violations(self, arch: Arch, tile: OperandTile, threads: int) -> Iterator[str]:
        if not tile.k_major or tile.cols * tile.dtype.size != tile.swizzle_bytes:
            yield "synchronous loads take any layout as nt, and at most 128 bytes of K a step"
        yield from super().violations(arch, tile, threads)

    def refusals(self, stored: Matrices) -> Iterator[str]:
        yield from ()

    def traffic(self, tile: OperandTile, operand: Matrices) -> Traffic:
        """Single elements are packed as they arrive, so they cannot be on their way during the MMAs."""
        if operand.has_vectors:
            return Traffic(2 * tile.nbytes / WARP_THREADS / VECTOR_BYTES, 2 * tile.nbytes, 0.5)
        elements = tile.rows * tile.cols
        return Traffic(elements / WARP_THREADS, tile.nbytes + elements * VECTOR_BYTES, 1)


class AsyncCopyLoader(Loader):
    type, header = "AsyncCopyLoader", "cp_async.cuh"

    def refusals(self, stored: Matrices) -> Iterator[str]:
        if not stored.is_row_major:
            yield f"{stored.name} has a stride of {stored.col_stride} where the kernel needs 1"
        elif stored.row_alignment < VECTOR_BYTES or stored.cols * stored.dtype.size % VECTOR_BYTES:
            yield f"{stored.name} has rows that do not start and end on multiples of {VECTOR_BYTES} bytes"

    def traffic(self, tile: OperandTile, operand: Matrices) -> Traffic:
        return Traffic(tile.nbytes / WARP_THREADS / VECTOR_BYTES, tile.nbytes, 0)


class TmaLoader(Loader):
    type, header = "InlineTmaLoader", "tma_inline.cuh"
    arguments = MapArguments
    barrier_bytes = 8

    def violations(self, arch: Arch, tile: OperandTile, threads: int) -> Iterator[str]:
        if arch.capability < (9, 0):
            yield f"{arch} has no TMA"
        if tile.dtype.size == 4 and not tile.k_major:
            yield "TMA lacks the swizzle that transposed 32-bit tiles need"

    def refusals(self, stored: Matrices) -> Iterator[str]:
        yield from tma_refusals(stored)

    def traffic(self, tile: OperandTile, operand: Matrices) -> Traffic:
        return Traffic(0, tile.nbytes, 0)

    def values(
        self, name: str, tile: OperandTile, operand: Matrices, batches: tuple[int, int]
    ) -> dict[str, Any]:
        tensor_map = tile.tensor_map(tile.stored(operand), batches)
        return {name: tensor_map, f"{name}_batches": Pair(*operand.distinct(batches))}


# By the instruction that reads global memory.
LOADERS: dict[str, Loader] = {"ld": RegisterLoader(), "cp": AsyncCopyLoader(), "tma": TmaLoader()}
