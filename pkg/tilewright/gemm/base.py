"""What the matmuls of Hopper and Blackwell share: TMA fills the stages, and MMAs read them in place."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tilewright.core.arguments import MapSpec, Pair
from tilewright.core.kernel import Kernel
from tilewright.core.matrices import Matrices
from tilewright.core.mma import MMA_M
from tilewright.core.tile import WARPGROUP_THREADS, OperandTile, tma_refusals
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.gemm.cost import Tiling
from tilewright.gemm.epilogue import OutputArguments, output_arguments
from tilewright.gemm.problem import MatmulProblem


@dataclass(frozen=True)
class TmaArguments(OutputArguments):
    a: MapSpec
    b: MapSpec
    a_batches: Pair
    b_batches: Pair


@dataclass(frozen=True)
class TmaKernel(Kernel[MatmulProblem]):
    op = "matmul"
    dtypes: ClassVar[tuple[DType, ...]] = (FLOAT16, BFLOAT16, FLOAT32)
    family: ClassVar[str]
    tma = async_copy = True

    dtype: DType
    layout: str  # "nt": A is stored [m, k] and B [n, k]; "tn": A is stored [k, m] and B [k, n]
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int

    @property
    @abstractmethod
    def suffix(self) -> str:
        """The end of its name."""

    @property
    @abstractmethod
    def consumers(self) -> int:
        """Warpgroups that take the sums to the epilogue."""

    @property
    @abstractmethod
    def epilogue_bytes(self) -> int: ...

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @cached_property
    def name(self) -> str:
        dtype = "tf32" if self.tf32 else self.dtype.short
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        return f"{self.op}_{self.arch.short}_{dtype}_{self.layout}_{tile}_s{self.stages}_{self.suffix}"

    @property
    def tf32(self) -> bool:
        return self.dtype is FLOAT32

    @property
    def promotes(self) -> bool:
        """Whether each step is summed alone, then scaled and added in registers."""
        return False

    @property
    def swapped(self) -> bool:
        """Whether it computes the transpose, so that m is the MMA's narrow side."""
        return self.tile_m < MMA_M

    @property
    def mma_m(self) -> int:
        return self.tile_n if self.swapped else self.tile_m

    @property
    def mma_n(self) -> int:
        return self.tile_m if self.swapped else self.tile_n

    @property
    def mma_blocks(self) -> int:
        """That share each MMA. Each holds its share of the tile's rows of A, and of B."""
        return 1

    @property
    def pass_cols(self) -> int:
        """Of the MMA's, that the epilogue takes at a time."""
        return self.mma_n

    @cached_property
    def a(self) -> OperandTile:
        """the MMA's first operand, which is the problem's B if swapped."""
        k_major = self.layout[1] == "t" if self.swapped else self.layout[0] == "n"
        return OperandTile.of(self.dtype, self.mma_m // self.mma_blocks, self.tile_k, k_major)

    @cached_property
    def b(self) -> OperandTile:
        k_major = self.layout[0] == "n" if self.swapped else self.layout[1] == "t"
        return OperandTile.of(self.dtype, self.mma_n // self.mma_blocks, self.tile_k, k_major)

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP_THREADS

    def stage_violations(self) -> Iterator[str]:
        if self.arch.family != self.family:
            yield f"{self.arch} has no {self.family}"
        if self.dtype not in self.dtypes or self.layout not in ("nt", "nn", "tn", "tt"):
            yield f"there is no {self.dtype} {self.layout} kernel"
        if self.tile_k * self.dtype.size % 128:
            yield "a step along K must be a multiple of 128 bytes, a whole swizzle"
        if self.stages < 2:
            yield "a step is issued before the last one is released, which takes two stages"

    def sources(self, problem: MatmulProblem) -> tuple[Matrices, Matrices]:
        """What the tiles `a` and `b` are loaded from, row by row."""
        first, second = (problem.b, problem.a) if self.swapped else (problem.a, problem.b)
        return self.a.stored(first), self.b.stored(second)

    def refusals(self, problem: MatmulProblem) -> Iterator[str]:
        if problem.a.dtype is not self.dtype:
            yield f"{problem.a.name} is {problem.a.dtype.name}, not {self.dtype.name}"
        if problem.precision != ("tf32" if self.tf32 else "strict"):
            yield f"it does not compute in {problem.precision} precision"
        for source in self.sources(problem):
            yield from tma_refusals(source)

    def loop_arguments(self, problem: MatmulProblem, a_slices: int = 1, b_slices: int = 1) -> dict[str, Any]:
        a, b = self.sources(problem)
        return {
            "a": self.a.tensor_map(a, problem.batches, a_slices),
            "b": self.b.tensor_map(b, problem.batches, b_slices),
            "a_batches": Pair(*a.distinct(problem.batches)),
            "b_batches": Pair(*b.distinct(problem.batches)),
            **output_arguments(problem),
        }
