"""What every convolution kernel shares: it is a dense matmul kernel with another loader."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tilewright.core.arguments import Arguments
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.matrices import Matrices
from tilewright.core.tile import ceil_div
from tilewright.dtypes import HALF_DTYPES, DType
from tilewright.gemm.mma_sync import joined
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import MAX_PATCHES
from tilewright.gemm.split_k import SplitSum
from tilewright.hardware import Gpu
from tilewright.ops.conv2d.loaders import Gather, Im2colTma, WindowLoader
from tilewright.ops.conv2d.packing import Pack, Unpack, packing_seconds
from tilewright.ops.conv2d.problem import ConvProblem


@dataclass(frozen=True)
class ImplicitMatmul(MatmulProblem):
    """The product of the windows and the filters, as if both were stored. DRAM only gives x, though."""

    x_bytes: int

    @cached_property
    def operand_bytes(self) -> tuple[int, ...]:
        return self.x_bytes, self.b.nbytes(self.batches), self.c.nbytes(self.batches)


@functools.lru_cache(maxsize=4)
def implicit_matmul(problem: ConvProblem, k: int) -> ImplicitMatmul:
    a = Matrices(*problem.x[:4], problem.out.rows, k, k, 1)
    b = Matrices(*problem.filters[:4], problem.out.cols, k, k, 1)
    return ImplicitMatmul(
        a, b, problem.out, problem.bias, (1, 1), problem.activation, "strict", problem.x_bytes
    )


@dataclass(frozen=True)
class ConvKernel(Kernel[ConvProblem]):
    """tile_m counts the result's pixels, and tile_n its channels."""

    op = "conv2d"
    layout = "nhwc"
    async_copy = True
    own_arguments: ClassVar[tuple[Any, ...]] = ()

    dtype: DType
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int

    @property
    @abstractmethod
    def dense(self) -> Any:
        """The matmul kernel whose main loop, epilogue, cost and launches it shares."""

    def __getattr__(self, name: str) -> Any:
        """Its template is the dense kernel's, and reads that one's tiles and warps."""
        if name.startswith("_") or name == "dense":
            raise AttributeError(name)
        return getattr(self.dense, name)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.tile_m, self.tile_n, self.tile_k, self.stages

    @property
    def tma(self) -> bool:
        return bool(self.dense.tma)

    @cached_property
    def loader(self) -> WindowLoader:
        return (Im2colTma if self.tma else Gather)(self.dense.a, self.dense.b)

    @cached_property
    def name(self) -> str:
        _, _, geometry = self.dense.name.partition("_nt_")
        return f"{self.op}_{self.arch.short}_{self.dtype.short}_{self.loader.name}_{geometry}"

    @property
    def arguments(self) -> type[Arguments]:  # type: ignore[override]
        return joined(self.dense.arguments, self.loader.arguments, *self.own_arguments)

    @property
    def threads(self) -> int:
        return int(self.dense.threads)

    @property
    def shared_bytes(self) -> int:
        return int(self.dense.shared_bytes)

    @property
    def auxiliaries(self) -> tuple[Kernel[Any], ...]:
        return Pack(self.arch), Unpack(self.arch), SplitSum(self.arch)

    def violations(self) -> Iterator[str]:
        if self.dtype not in HALF_DTYPES:
            yield f"there is no {self.dtype} convolution"
        elif of_dense := list(self.dense.violations()):
            yield from of_dense
        elif self.tile_k * self.dtype.size > 128:
            yield "a step takes at most one cache line of each window"

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        if problem.x.dtype is not self.dtype:
            yield f"x is {problem.x.dtype.name}, not {self.dtype.name}"
        yield from self.loader.refusals(problem)
        tiles = ceil_div(problem.out.rows, self.tile_m) * ceil_div(problem.out.cols, self.tile_n)
        if tiles > MAX_PATCHES or self.loader.depth(problem) > MAX_EXTENT:
            yield "it has 2^31 tiles or more, or as many elements in a window"

    def product_cost(self, product: ImplicitMatmul, gpu: Gpu) -> Cost:
        cost: Cost = self.dense.cost(product, gpu)
        return cost

    def product_launches(
        self, product: ImplicitMatmul, gpu: Gpu, workspace: Workspace
    ) -> tuple[list[Launch], dict[str, Any]]:
        """The dense kernel's, and the values of `own_arguments`."""
        return self.dense.launches(product, gpu, workspace), {}

    def cost(self, problem: ConvProblem, gpu: Gpu) -> Cost:
        seconds, waves, bound = self.product_cost(implicit_matmul(problem, self.loader.depth(problem)), gpu)
        copies = sum(packing_seconds(one, gpu) for one in (*problem.packings, problem.unpacking) if one)
        return Cost(seconds + copies, waves, bound if seconds > copies else "packing")

    def launches(self, problem: ConvProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        product = implicit_matmul(problem, self.loader.depth(problem))
        (dense, *summing), own_values = self.product_launches(product, gpu, workspace)
        values = vars(dense.arguments) | self.loader.values(problem) | own_values
        return [
            *map(Pack(self.arch).copying, problem.packings),
            dense._replace(kernel=self, arguments=self.arguments(**values)),
            *summing,
            *([Unpack(self.arch).copying(problem.unpacking)] if problem.unpacking else []),
        ]
