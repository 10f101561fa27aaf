"""The host side of templates/include/piece.cuh: kernels that only wait for memory, and their arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, TypeVar

from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel, Problem, SlowPath, Workspace
from tilewright.core.matrices import Matrices, Strided
from tilewright.core.sizes import value_of
from tilewright.core.storage import first_fault, why_no_vectors, why_ragged
from tilewright.core.tile import VECTOR_BYTES
from tilewright.dtypes import DType
from tilewright.hardware import Gpu

PIECE_ELEMENTS = 8

P = TypeVar("P", bound=Problem)


class PieceType(IntEnum):
    FLOAT16 = 0
    BFLOAT16 = 1
    FLOAT32 = 2
    FLOAT8_E4M3FN = 3


@dataclass(frozen=True)
class PieceRows(Strided):
    type: PieceType
    bits: int
    is_contiguous: bool
    vector_mask: int  # the bits of a piece's address that must be 0 for it to move as vectors

    @staticmethod
    def of(matrices: Matrices) -> PieceRows:
        dtype = matrices.dtype
        mask = min(PIECE_ELEMENTS * dtype.size, VECTOR_BYTES) - 1
        kind = PieceType[dtype.name.upper()]
        return PieceRows(
            matrices.address, *matrices.byte_strides, kind, dtype.bits, matrices.is_row_major, mask
        )


def why_no_pieces(arrays: Sequence[Matrices]) -> SlowPath | None:
    """Why some of their elements would move one at a time."""
    return first_fault([why_no_vectors], arrays)


def vector_refusals(dtype: DType, arrays: Sequence[Matrices]) -> Iterator[str]:
    """Of VectorPieces."""
    for array in arrays:
        if array.dtype is not dtype:
            yield f"{array.name} is {array.dtype}, not {dtype}"
    if fault := first_fault([why_no_vectors, why_ragged], arrays):
        yield fault.cause


@dataclass(frozen=True)
class PieceKernel(Kernel[P]):
    """One launch, which DRAM should bound."""

    dram_efficiency: ClassVar[float] = 0.8  # an estimate

    @property
    def threads(self) -> int:
        return 128

    @property
    def shared_bytes(self) -> int:
        return 0

    def refusals(self, problem: P) -> Iterator[str]:
        return iter(())

    def cost(self, problem: P, gpu: Gpu) -> Cost:
        """An op's variants rank alike at every size, so the price may be read without fixing the size."""
        (launch,) = self.launches(problem, gpu, Workspace(0))
        seconds = value_of(problem.nbytes) / (gpu.dram_bandwidth * self.dram_efficiency)
        return Cost(CONSTANTS[gpu.family].launch_seconds + seconds, value_of(launch.blocks) / gpu.sms, "DRAM")
