"""The Hopper matmul: templates/matmul/wgmma.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.dtypes import BFLOAT16, FLOAT16, DType
from tilewright.hardware import Gpu
from tilewright.kernels.banded_order import MAX_PATCHES, BandedArguments, BandedOrder
from tilewright.kernels.matmul_model import Tiling, persistent_cost
from tilewright.kernels.tile import TMA_ALIGNMENT, OperandTile, Tile, ceil_div, round_up, tma_refusals
from tilewright.ops.matmul import MatmulProblem
from tilewright.runtime.arguments import MapSpec, Pair
from tilewright.runtime.kernel import Cost, Kernel, Launch, Workspace

WARPGROUP_THREADS, WARPGROUP_WARPS = 128, 4
MMA_M, STRIP_ROWS = 64, 16
BARRIER_BYTES = 8
STAGING_BYTES_PER_WARP = 4096

# By number of consumers: what setmaxnreg leaves each thread, less what addresses and the epilogue need.
ACCUMULATOR_REGISTERS = {1: 128, 2: 192, 3: 112}


@dataclass(frozen=True)
class WgmmaArguments(BandedArguments):
    a: MapSpec
    b: MapSpec
    c: MapSpec
    a_batches: Pair
    b_batches: Pair
    steps: int


@dataclass(frozen=True)
class WgmmaMatmul(Kernel[MatmulProblem]):
    op = "matmul"
    template = "matmul/wgmma.cu.j2"
    arguments = WgmmaArguments
    tma = async_copy = True

    dtype: DType
    layout: str  # "nt": A is stored [m, k] and B [n, k]; "nn": B is stored [k, n]
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    cluster_m: int = 1
    cluster_n: int = 1

    @cached_property
    def name(self) -> str:
        return (
            f"matmul_{self.arch.short}_{self.dtype.short}_{self.layout}_{self.tile_m}x{self.tile_n}x{self.tile_k}"
            f"_s{self.stages}_c{self.cluster_m}x{self.cluster_n}"
        )

    @cached_property
    def a(self) -> OperandTile:
        return OperandTile.of(self.dtype, self.tile_m, self.tile_k, k_major=self.layout[0] == "n")

    @cached_property
    def b(self) -> OperandTile:
        return OperandTile.of(self.dtype, self.tile_n, self.tile_k, k_major=self.layout[1] == "t")

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply. Each takes 64 rows, or 128 of the tallest tile."""
        return 2 if self.tile_m == 4 * MMA_M else self.tile_m // MMA_M

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP_THREADS

    @property
    def store_box(self) -> Tile:
        panel_bytes = Tile(self.dtype, STRIP_ROWS, self.tile_n).swizzle_bytes
        return Tile(self.dtype, STRIP_ROWS, panel_bytes // self.dtype.size)

    @property
    def store_buffers(self) -> int:
        return STAGING_BYTES_PER_WARP // self.store_box.nbytes

    @cached_property
    def shared_bytes(self) -> int:
        stage = self.a.nbytes + self.b.nbytes + 2 * BARRIER_BYTES
        staging = self.consumers * WARPGROUP_WARPS * STAGING_BYTES_PER_WARP
        return round_up(self.stages * stage + staging, 1024)

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.arch.family != "wgmma":
            yield f"{self.arch} has no wgmma"
        if self.dtype not in (FLOAT16, BFLOAT16) or self.layout not in ("nt", "nn", "tn", "tt"):
            yield f"there is no {self.dtype} {self.layout} kernel"
        if self.tile_m not in (64, 128, 192, 256) or self.tile_n not in range(16, 257, 16):
            yield "tile_m must be 64, 128, 192 or 256, and tile_n a multiple of 16 up to 256"
        elif (
            self.tile_m * self.tile_n
            > ACCUMULATOR_REGISTERS[self.consumers] * self.consumers * WARPGROUP_THREADS
        ):
            yield f"a {self.tile_m}x{self.tile_n} accumulator would spill"
        if self.tile_k % 64:
            yield "tile_k must be a multiple of 64, a whole 128-byte swizzle"
        if self.stages < 2:
            yield "a step is issued before the last one is released, which takes two stages"
        # Two blocks always fit a pair of SMs; larger clusters would leave some SMs of a GPC idle.
        if (self.cluster_m, self.cluster_n) not in ((1, 1), (2, 1), (1, 2)):
            yield "a cluster must have one block or two"
        else:
            yield from self.a.violations(slices=self.cluster_n)
            yield from self.b.violations(slices=self.cluster_m)

    def refusals(self, problem: MatmulProblem) -> Iterator[str]:
        if problem.a.dtype is not self.dtype:
            yield f"{problem.a.name} is {problem.a.dtype}; it must be float16 or bfloat16"
        if problem.precision == "fp16":
            yield "it accumulates in float32"
        if problem.bias or problem.activation or problem.c.dtype is not self.dtype:
            yield "bias, activation and out_dtype have no kernel"
        yield from tma_refusals(self.a.stored(problem.a))
        yield from tma_refusals(self.b.stored(problem.b))
        yield from tma_refusals(problem.c)
        if problem.c.cols * self.dtype.size % TMA_ALIGNMENT:
            yield f"n is {problem.c.cols}, and TMA would overrun a row that does not end on 16 bytes: pad it"
        if self._order(problem, slots=1).patches > MAX_PATCHES:
            yield "it has 2^31 tiles or more"

    def _order(self, problem: MatmulProblem, slots: int) -> BandedOrder:
        batch, m, n, _ = problem.sizes
        return BandedOrder.over(
            batch, m, n, self.tile_m * self.cluster_m, self.tile_n * self.cluster_n, slots
        )

    def _order_on(self, problem: MatmulProblem, gpu: Gpu) -> BandedOrder:
        return self._order(problem, max(1, gpu.sms // (self.cluster_m * self.cluster_n)))

    def cost(self, problem: MatmulProblem, gpu: Gpu) -> Cost:
        tiling = Tiling(
            self.tile_m,
            self.tile_n,
            self.tile_k,
            self.stages,
            self.cluster_m,
            self.cluster_n,
            mma_clocks=2 * self.tile_m * self.tile_n * self.tile_k / gpu.tensor_flops_per_clock,
            # Every 64 rows of A read all of B again.
            shared_read_bytes=self.a.nbytes + self.b.nbytes * self.tile_m / MMA_M,
        )
        return persistent_cost(problem, gpu, tiling, self._order_on(problem, gpu))

    def launches(self, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        order = self._order_on(problem, gpu)
        arguments = WgmmaArguments(
            a=self.a.tensor_map(self.a.stored(problem.a), problem.batches, slices=self.cluster_n),
            b=self.b.tensor_map(self.b.stored(problem.b), problem.batches, slices=self.cluster_m),
            c=self.store_box.tensor_map(problem.c, problem.batches),
            a_batches=Pair(*problem.a.distinct(problem.batches)),
            b_batches=Pair(*problem.b.distinct(problem.batches)),
            steps=ceil_div(problem.a.cols, self.tile_k),
            **order.arguments(inner_batches=problem.batches[0]),
        )
        cluster_blocks = self.cluster_m * self.cluster_n
        return [Launch(self, arguments, order.clusters * cluster_blocks, cluster_blocks)]
