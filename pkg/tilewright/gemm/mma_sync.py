"""The matmuls on mma_sync_loop.cuh: templates/matmul/mma_sync.cu.j2, and fma.cu.j2 for true float32."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tilewright.core.arguments import Arguments
from tilewright.core.cost import SCHEDULERS
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.mma import Instruction
from tilewright.core.tile import WARP_THREADS, OperandTile, ceil_div, round_up
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.gemm.epilogue import OutputArguments, output_arguments
from tilewright.gemm.loaders import LOADERS, Loader
from tilewright.gemm.mma_sync_cost import BESIDE_TCGEN05, Block, Schedule, best_schedule
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import MAX_PATCHES, BandedArguments
from tilewright.gemm.split_k import SplitSum, in_parts
from tilewright.hardware import RESERVED_SHARED_BYTES, Gpu

SM_REGISTERS, THREAD_REGISTERS = 65536, 255
ADDRESS_REGISTERS = 56
FEWEST_REGISTERS = 136  # with 128, the epilogue spills under some versions of ptxas
MOST_RESIDENT_BLOCKS = 4
PATCH_ROWS, PATCH_COLS, PATCH_BYTES = 16, 32, 2048
MMA_K_BYTES = 32


@dataclass(frozen=True)
class SyncArguments(BandedArguments, OutputArguments):
    steps: int
    part_steps: int
    out_has_vectors: int


@functools.cache
def joined(*structs: Any) -> type[Arguments]:
    return dataclasses.make_dataclass("Arguments", (), bases=structs, frozen=True)


@dataclass(frozen=True)
class SyncMatmul(Kernel[MatmulProblem]):
    op = "matmul"
    template = "matmul/mma_sync.cu.j2"
    dtypes: ClassVar[tuple[DType, ...]] = (FLOAT16, BFLOAT16, FLOAT32)

    dtype: DType
    layout: str  # of the tiles in shared memory; only `ld` loads take operands that lie otherwise
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    warps_m: int
    warps_n: int
    loads: str  # a key of LOADERS
    fp16_accumulate: bool = False

    @cached_property
    def name(self) -> str:
        inputs = "tf32" if self.tf32 else self.dtype.short + "acc16" * self.fp16_accumulate
        return (
            f"{self.op}_{self.arch.short}_{inputs}_{self.layout if self.async_copy else 'any'}"
            f"_{self.tile_m}x{self.tile_n}x{self.tile_k}_s{self.stages}_w{self.warps_m}x{self.warps_n}_{self.loads}"
        )

    @property
    def tma(self) -> bool:
        return self.loads == "tma"

    @property
    def async_copy(self) -> bool:
        return self.loads != "ld"

    @property
    def tf32(self) -> bool:
        return self.dtype is FLOAT32

    @cached_property
    def precision(self) -> str:
        return "tf32" if self.tf32 else "fp16" if self.fp16_accumulate else "strict"

    @property
    def loader(self) -> Loader:
        return LOADERS[self.loads]

    @property
    def arguments(self) -> type[Arguments]:  # type: ignore[override]
        return joined(SyncArguments, self.loader.arguments)

    @property
    def auxiliaries(self) -> tuple[Kernel[Any], ...]:
        return (SplitSum(self.arch),)

    @property
    def instruction(self) -> Instruction:
        inputs, accumulator = (
            "tf32" if self.tf32 else self.dtype.short,
            "f16" if self.fp16_accumulate else "f32",
        )
        return Instruction(inputs, accumulator, MMA_K_BYTES // self.dtype.size)

    @cached_property
    def a(self) -> OperandTile:
        return OperandTile.of(self.dtype, self.tile_m, self.tile_k, k_major=self.layout[0] == "n")

    @cached_property
    def b(self) -> OperandTile:
        return OperandTile.of(self.dtype, self.tile_n, self.tile_k, k_major=self.layout[1] == "t")

    @property
    def warp_m(self) -> int:
        return self.tile_m // self.warps_m

    @property
    def warp_n(self) -> int:
        return self.tile_n // self.warps_n

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * WARP_THREADS

    @cached_property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @cached_property
    def shared_bytes(self) -> int:
        alignment = 8 * max(self.a.swizzle_bytes, self.b.swizzle_bytes)
        return round_up(self.stages * (self.stage_bytes + self.loader.barrier_bytes), alignment)

    @property
    def math_registers(self) -> int:
        """The sums, and two slices' fragments."""
        sums = self.warp_m * self.warp_n // WARP_THREADS // (2 if self.fp16_accumulate else 1)
        return sums + 2 * (self.warp_m + self.warp_n) * MMA_K_BYTES // 4 // WARP_THREADS

    @cached_property
    def registers(self) -> int:
        """Enough for a thread not to spill. A synchronous load has a register for each element at first."""
        staged = 0 if self.async_copy else 24 + self.stage_bytes // self.threads // 2
        return round_up(max(self.math_registers + ADDRESS_REGISTERS + staged, FEWEST_REGISTERS), 8)

    def resident_blocks(self, shared_bytes: int) -> int:
        by_shared = (shared_bytes + RESERVED_SHARED_BYTES) // (self.shared_bytes + RESERVED_SHARED_BYTES)
        return max(1, min(by_shared, SM_REGISTERS // (self.threads * self.registers), MOST_RESIDENT_BLOCKS))

    @property
    def blocks_per_sm(self) -> int:
        return self.resident_blocks(self.arch.shared_bytes)

    def violations(self) -> Iterator[str]:
        if self.dtype not in self.dtypes or self.layout not in ("nt", "nn", "tn", "tt"):
            yield f"there is no {self.dtype} {self.layout} kernel"
        elif self.loads not in LOADERS:
            yield f"loads must be one of {', '.join(LOADERS)}"
        elif self.tile_m % (self.warps_m * PATCH_ROWS) or self.tile_n % (self.warps_n * PATCH_COLS):
            yield f"each warp must have a multiple of {PATCH_ROWS} rows and {PATCH_COLS} columns"
        elif self.tile_k * self.dtype.size not in (64, 128, 256):
            yield "a step must be 64, 128 or 256 bytes of K"
        else:
            yield from super().violations()
            yield from self._pipeline_violations()

    def _pipeline_violations(self) -> Iterator[str]:
        if self.stages < 2:
            yield "one stage is filled while another is read, which takes two"
        if self.fp16_accumulate and self.dtype is not FLOAT16:
            yield "only float16 operands can have float16 accumulators"
        if self.math_registers + ADDRESS_REGISTERS > min(THREAD_REGISTERS, SM_REGISTERS // self.threads):
            yield f"a warp's {self.warp_m}x{self.warp_n} accumulator would spill"
        if self.warps_m * self.warps_n * PATCH_BYTES > self.stage_bytes:
            yield "the epilogue does not fit in a stage"
        for tile, warp_extent in ((self.a, self.warp_m), (self.b, self.warp_n)):
            yield from tile.violations()
            yield from self.loader.violations(self.arch, tile, self.threads)
            if not tile.k_major and (warp_extent & (warp_extent - 1) or tile.swizzle_bytes < 128):
                yield "a transposed tile needs rows of whole cache lines, and a power of two for each warp"

    def refusals(self, problem: MatmulProblem) -> Iterator[str]:
        if problem.a.dtype is not self.dtype:
            yield f"{problem.a.name} is {problem.a.dtype.name}, not {self.dtype.name}"
        if problem.precision != self.precision:
            yield f"its precision is {self.precision}, not {problem.precision}"
        yield from self.loader.refusals(self.a.stored(problem.a))
        yield from self.loader.refusals(self.b.stored(problem.b))
        batch, m, n, _ = problem.sizes
        if batch * ceil_div(m, self.tile_m) * ceil_div(n, self.tile_n) > MAX_PATCHES:
            yield "it has 2^31 tiles or more"

    def _math_clocks(self, gpu: Gpu) -> float:
        flops_per_clock = gpu.mma_sync_flops_per_clock * self.instruction.k / 16
        return 2 * self.tile_m * self.tile_n * self.tile_k / flops_per_clock

    def _instructions(self) -> float:
        """Of one warp in one step, but for global loads: MMAs, fragment loads and the loop's own."""
        slices = self.tile_k * self.dtype.size // MMA_K_BYTES
        loads = sum(
            extent // 16 * (4 if self.tf32 and not tile.k_major else 1)
            for tile, extent in ((self.a, self.warp_m), (self.b, self.warp_n))
        )
        return slices * (self.warp_m * self.warp_n // 128 + loads) + 16

    def _fragment_bytes(self) -> float:
        """That the block reads from shared memory in one step."""
        return self.a.nbytes * self.warps_n + self.b.nbytes * self.warps_m

    def _schedule(self, problem: MatmulProblem, gpu: Gpu) -> Schedule:
        warps = self.warps_m * self.warps_n
        traffic = [self.loader.traffic(self.a, problem.a), self.loader.traffic(self.b, problem.b)]
        loads, passed_bytes, stalls = map(sum, zip(*traffic, strict=True))
        block = Block(
            self.tile_m,
            self.tile_n,
            self.tile_k,
            stages_in_flight=self.stages - 1.25 if self.async_copy else 0.6,
            warps=warps,
            resident=self.resident_blocks(gpu.shared_bytes),
            math_clocks=self._math_clocks(gpu),
            shared_bytes_moved=self._fragment_bytes() + passed_bytes,
            issue_clocks=(warps * self._instructions() + 4 * loads) / SCHEDULERS,
            stalls=stalls,
        )
        return best_schedule(problem, gpu, block)

    def cost(self, problem: MatmulProblem, gpu: Gpu) -> Cost:
        cost = self._schedule(problem, gpu).cost
        return cost._replace(seconds=cost.seconds * BESIDE_TCGEN05) if self.arch.family == "tcgen05" else cost

    def _values(self, problem: MatmulProblem) -> dict[str, Any]:
        """The arguments that do not depend on the schedule."""
        return {
            "steps": max(1, ceil_div(problem.a.cols, self.tile_k)),
            "out_has_vectors": problem.c.has_vectors,
            **output_arguments(problem),
            **self.loader.values("a", self.a, problem.a, problem.batches),
            **self.loader.values("b", self.b, problem.b, problem.batches),
        }

    def launches(self, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        _, order, parts, part_steps = self._schedule(problem, gpu)

        def multiplying(product: MatmulProblem, part_steps: int) -> Launch:
            values = self._values(product) | order.arguments(inner_batches=problem.batches[0])
            return Launch(self, self.arguments(**values | {"part_steps": part_steps}), order.clusters)

        if parts == 1:
            return [multiplying(problem, 0)]
        partial = in_parts(problem, parts, workspace)
        return [
            multiplying(partial, part_steps),
            SplitSum(self.arch).adding(problem, partial.c.address, parts),
        ]


@dataclass(frozen=True)
class FmaMatmul(SyncMatmul):
    """A lane holds a 4th of its warp's rows and an 8th of its columns, and takes four of K at a time."""

    template = "matmul/fma.cu.j2"
    dtypes = (FLOAT32,)

    @property
    def tf32(self) -> bool:
        return False

    @property
    def _lane_values(self) -> int:
        return self.warp_m // 4 + self.warp_n // 8

    @property
    def math_registers(self) -> int:
        return self.warp_m * self.warp_n // WARP_THREADS + 2 * 4 * self._lane_values

    def _math_clocks(self, gpu: Gpu) -> float:
        return 2 * self.tile_m * self.tile_n * self.tile_k / gpu.fma_flops_per_clock

    def _instructions(self) -> float:
        return self.tile_k * (self.warp_m * self.warp_n / WARP_THREADS + self._lane_values / 4) + 16

    def _fragment_bytes(self) -> float:
        """Even as a broadcast, 16 bytes a lane take two passes."""
        return self.warps_m * self.warps_n * self.tile_k / 4 * self._lane_values * 256
