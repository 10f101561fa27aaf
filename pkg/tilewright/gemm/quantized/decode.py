"""The policies that make the mma.sync loop a decode kernel for quantised weights of every format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from tilewright.core.arguments import Address, Arguments
from tilewright.core.matrices import Matrices, Strided
from tilewright.core.quantized import PANEL, Quantized, WeightPacking
from tilewright.dtypes import BFLOAT16, FLOAT32, HALF_DTYPES
from tilewright.gemm.kernel import Gemm, Product
from tilewright.gemm.loaders import PREFETCH_BYTES, DenseLoader, vector_refusals
from tilewright.gemm.mma_sync import MmaSync
from tilewright.hardware import RESERVED_SHARED_BYTES, Arch

TILE_M, TILE_N, WARPS = 32, 128, 4
HALF_ROWS = TILE_N // 2
MOST_RESIDENT_BLOCKS = 2  # a thread then has all the registers that it can address


class QuantizedMmaSync(MmaSync):
    """A stage is a QuantizedStage, whose sizes are no free choices."""

    name = "quantized"

    @classmethod
    def on(cls, arch: Arch) -> QuantizedMmaSync:
        """Where a fourth stage would cost an SM its second block, three stages of two keep more in flight."""
        deep, shallow = (cls(BFLOAT16, "nt", TILE_M, TILE_N, PANEL, stages, 1, WARPS) for stages in (4, 3))
        return max(deep, shallow, key=lambda loop: loop.blocks_within(arch.shared_bytes))

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + TILE_N * (PANEL + FLOAT32.size)

    @property
    def alignment(self) -> int:
        """Its swizzles count from the stage's start."""
        return 128

    def blocks_within(self, shared_bytes: int) -> int:
        each = self.stages * self.stage_bytes + RESERVED_SHARED_BYTES
        return max(1, min((shared_bytes + RESERVED_SHARED_BYTES) // each, MOST_RESIDENT_BLOCKS))

    def resident_blocks(self, gemm: Gemm, shared_bytes: int) -> int:
        return self.blocks_within(shared_bytes)

    def shape_violations(self) -> Iterator[str]:
        if (self.layout, self.tile_m, self.tile_n, self.tile_k, self.warps_n) != (
            "nt",
            TILE_M,
            TILE_N,
            PANEL,
            WARPS,
        ):
            yield f"a tile of quantised weights is {TILE_M}x{TILE_N}x{PANEL}"

    def violations(self, gemm: Gemm) -> Iterator[str]:
        return iter(())


class Pairing(NamedTuple):
    """Which of the tile's rows a warp takes: the step to the next row, fragment and warp."""

    row_step: int
    fragment_step: int
    warp_step: int


NEIGHBOURS, HALVES, ALTERNATING = Pairing(1, 16, 32), Pairing(1, HALF_ROWS, 16), Pairing(2, 1, 32)


@dataclass(frozen=True)
class HalvesArguments(Arguments):
    """Where the two halves of a tile's weights lie."""

    weights: Annotated[Sequence[Address], 2]
    packing: WeightPacking
    half_distance: int  # from the first to the second, in rows
    row_step: int  # 2 if gate and up rows alternate


@dataclass(frozen=True)
class QuantizedArguments(HalvesArguments):
    """A subclass adds x."""

    fragment_step: int
    warp_step: int
    read_once: bool  # so L2 should evict them first


@dataclass(frozen=True)
class DenseQuantizedArguments(QuantizedArguments):
    x: Strided
    prefetched_lines: int  # of each row, before the previous kernel has ended


class QuantizedLoader(DenseLoader):
    """Of one weight, or of a gate and its up."""

    loads, layout_name, decodes = "cp", "quantized", True
    arguments: ClassVar[Any] = DenseQuantizedArguments

    def why_unreadable(self, gemm: Gemm, operand: str, stored: Matrices) -> Iterator[str]:
        return vector_refusals(stored) if operand == "a" else iter(())

    def values(self, gemm: Gemm, problem: Any) -> DenseQuantizedArguments:
        dtype: Quantized = problem.b.dtype
        up = getattr(problem, "up", None)
        return DenseQuantizedArguments(
            (problem.b.address, (up or problem.b).address),
            WeightPacking.of(dtype),
            0 if up else HALF_ROWS,
            *(HALVES if up else NEIGHBOURS),
            read_once=problem.a.rows <= TILE_M and problem.batches == (1, 1),
            x=Strided.of(problem.a),
            prefetched_lines=PREFETCH_BYTES // TILE_N // PANEL,
        )


@dataclass(frozen=True)
class CutArguments(Arguments):
    """How the work is cut, beyond what the scheduler is told: see split_k.py."""

    spare_cols: int = 0  # of each tile
    # Of split-K where there are no clusters.
    partial_sums: Address | None = None
    added_splits: int = 0  # in the second launch


class QuantizedProduct(Product):
    dtypes, arguments = HALF_DTYPES, CutArguments

    def values(self, gemm: Gemm, problem: Any) -> CutArguments:
        return CutArguments()
