"""The host side of templates/include/piece.cuh: kernels that only wait for memory, and their arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel, Problem, SlowPath, Workspace
from tilewright.core.matrices import Matrices, Strided
from tilewright.core.sizes import value_of
from tilewright.core.space import Group, Space
from tilewright.core.storage import first_fault, why_no_vectors, why_ragged
from tilewright.core.tile import VECTOR_BYTES
from tilewright.dtypes import HALF_DTYPES
from tilewright.hardware import Arch, Gpu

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


def ceil_log2(count: int) -> int:
    return (count - 1).bit_length()


@dataclass(frozen=True)
class PieceKernel(Kernel[P]):
    """One launch, which DRAM should bound."""

    @property
    def dram_efficiency(self) -> float:
        """An estimate."""
        return 0.8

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


@dataclass(frozen=True)
class VectorOrGeneral(PieceKernel[P]):
    """An op's two variants. Both learn their types at run time, which halves their size in the wheel."""

    is_general: bool  # or else it takes only whole, aligned vectors of 16-bit elements

    @property
    def dram_efficiency(self) -> float:
        """Estimates."""
        return 0.7 if self.is_general else 0.9

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_{'general' if self.is_general else 'vector'}"

    def vector_refusals(self, arrays: Sequence[Matrices]) -> Iterator[str]:
        for array in arrays:
            if array.dtype not in HALF_DTYPES:
                yield f"{array.name} is {array.dtype}, not a 16-bit type"
        if fault := first_fault([why_no_vectors, why_ragged], arrays):
            yield fault.cause

    @classmethod
    def space(cls) -> Space:
        def baseline(arch: Arch) -> list[Group]:
            return [(cls(arch, is_general),) for is_general in (True, False)]

        return Space(baseline, baseline)
