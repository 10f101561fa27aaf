"""What every kernel on Hopper's main loop shares: templates/mma/wgmma_kernel.cu.j2."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.kernels.matmul_model import Tiling
from tilewright.kernels.output import OutputArguments, output_arguments
from tilewright.kernels.tile import OperandTile, round_up, tma_refusals
from tilewright.ops.matmul import MatmulProblem
from tilewright.ops.matrices import Matrices
from tilewright.runtime.arguments import MapSpec, Pair
from tilewright.runtime.kernel import Kernel

WARPGROUP_THREADS, WARPGROUP_WARPS = 128, 4
MMA_M, STRIP_ROWS = 64, 16
BARRIER_BYTES = 8
# The ring has two barriers a stage; these are the turns' and the epilogue's.
OTHER_BARRIERS = 3

# By number of consumers: a thread's registers, less what addresses and the epilogue need.
ACCUMULATOR_REGISTERS = {1: 128, 2: 160, 3: 96}


@dataclass(frozen=True)
class WgmmaArguments(OutputArguments):
    a: MapSpec
    b: MapSpec
    a_batches: Pair
    b_batches: Pair


@dataclass(frozen=True)
class WgmmaKernel(Kernel[MatmulProblem]):
    op = "matmul"
    dtypes: ClassVar[tuple[DType, ...]] = (FLOAT16, BFLOAT16, FLOAT32)
    promotes: ClassVar[bool] = False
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
        """Warpgroups that multiply."""

    @property
    @abstractmethod
    def epilogue_bytes(self) -> int: ...

    @cached_property
    def name(self) -> str:
        dtype = "tf32" if self.tf32 else self.dtype.short
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        return f"{self.op}_{self.arch.short}_{dtype}_{self.layout}_{tile}_s{self.stages}_{self.suffix}"

    @property
    def tf32(self) -> bool:
        return self.dtype is FLOAT32

    @property
    def swapped(self) -> bool:
        """Whether it computes the transpose, so that m is wgmma's narrow side."""
        return self.tile_m < MMA_M

    @property
    def mma_m(self) -> int:
        return self.tile_n if self.swapped else self.tile_m

    @property
    def mma_n(self) -> int:
        return self.tile_m if self.swapped else self.tile_n

    @cached_property
    def a(self) -> OperandTile:
        """wgmma's first operand, which is the problem's B if swapped."""
        k_major = self.layout[1] == "t" if self.swapped else self.layout[0] == "n"
        return OperandTile.of(self.dtype, self.mma_m, self.tile_k, k_major)

    @cached_property
    def b(self) -> OperandTile:
        k_major = self.layout[0] == "n" if self.swapped else self.layout[1] == "t"
        return OperandTile.of(self.dtype, self.mma_n, self.tile_k, k_major)

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP_THREADS

    @cached_property
    def shared_bytes(self) -> int:
        barriers = (2 * self.stages + OTHER_BARRIERS) * BARRIER_BYTES
        return round_up(self.stages * (self.a.nbytes + self.b.nbytes) + self.epilogue_bytes + barriers, 1024)

    def loop_violations(self, consumers_per_tile: int, a_slices: int = 1, b_slices: int = 1) -> Iterator[str]:
        if self.arch.family != "wgmma":
            yield f"{self.arch} has no wgmma"
        if self.dtype not in self.dtypes or self.layout not in ("nt", "nn", "tn", "tt"):
            yield f"there is no {self.dtype} {self.layout} kernel"
        if self.dtype.size != 2 and self.layout != "nt":
            yield "wgmma transposes only 16-bit operands"
        if self.tile_k * self.dtype.size % 128:
            yield "a step along K must be a multiple of 128 bytes, a whole swizzle"
        if self.stages < 2:
            yield "a step is issued before the last one is released, which takes two stages"
        if self.mma_m not in (64, 128, 192, 256) or self.mma_n not in range(16, 257, 16):
            yield "wgmma takes 64, 128, 192 or 256 rows here, and a multiple of 16 columns up to 256"
            return
        fragments = self.mma_m // MMA_M // consumers_per_tile
        if fragments * self.mma_n // 2 > ACCUMULATOR_REGISTERS[self.consumers]:
            yield f"a {self.tile_m}x{self.tile_n} accumulator would spill"
        yield from self.a.violations(a_slices)
        yield from self.b.violations(b_slices)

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

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(
            self.tile_m,
            self.tile_n,
            self.tile_k,
            self.stages,
            mma_flops=self.tile_m * self.tile_n * self.tile_k * self.dtype.size,
            # Every 64 rows of A read all of B again.
            shared_read_bytes=self.a.nbytes + self.b.nbytes * self.mma_m / MMA_M,
            # A lone consumer leaves the tensor cores idle while it promotes.
            idle_fraction=(0.15 if self.consumers > 1 else 0.8) if self.promotes else 0.0,
        )

    def loop_arguments(self, problem: MatmulProblem, a_slices: int = 1, b_slices: int = 1) -> dict[str, Any]:
        a, b = self.sources(problem)
        return {
            "a": self.a.tensor_map(a, problem.batches, a_slices),
            "b": self.b.tensor_map(b, problem.batches, b_slices),
            "a_batches": Pair(*a.distinct(problem.batches)),
            "b_batches": Pair(*b.distinct(problem.batches)),
            **output_arguments(problem),
        }
