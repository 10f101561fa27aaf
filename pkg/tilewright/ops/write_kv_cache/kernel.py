"""The kernel of tw.write_kv_cache: templates/write_kv_cache/scatter.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from tilewright.core.arguments import Address, Arguments, FastDivmod, FloatType, Int64
from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel, Launch, SlowPath, Workspace
from tilewright.core.matrices import Strided, StridedFloats
from tilewright.core.storage import first_fault, why_no_vectors
from tilewright.core.tile import ceil_div
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32, INT64
from tilewright.hardware import Gpu
from tilewright.ops.write_kv_cache import Write, WriteProblem

DRAM_EFFICIENCY = 0.8  # an estimate


@dataclass(frozen=True)
class WriteArguments(Arguments):
    tokens: StridedFloats
    cache: Strided
    cache_type: FloatType | None  # unless it is fp8
    is_fp8: bool
    scale: Address | None
    scale_bytes: Int64
    has_vectors: bool
    cols: int
    pieces: int
    pieces_per_head: FastDivmod


@dataclass(frozen=True)
class ScatterArguments(Arguments):
    writes: Annotated[Sequence[WriteArguments], 2]
    slots: Address
    slot_bytes: Int64
    has_int64_slots: bool
    pool_slots: int
    page_size: FastDivmod
    heads: FastDivmod
    key_blocks: int


@dataclass(frozen=True)
class Scatter(Kernel[WriteProblem]):
    """It waits for memory alone, so it takes its types at run time and one variant serves all."""

    op = "write_kv_cache"
    template = "write_kv_cache/scatter.cu.j2"
    arguments = ScatterArguments
    piece_elements = 8

    @property
    def name(self) -> str:
        return f"write_kv_cache_{self.arch.short}_scatter"

    @property
    def threads(self) -> int:
        return 128

    @property
    def shared_bytes(self) -> int:
        return 0

    def refusals(self, problem: WriteProblem) -> Iterator[str]:
        return iter(())

    def slow_path(self, problem: WriteProblem) -> SlowPath | None:
        return first_fault([why_no_vectors], [array for write in problem.writes for array in write[:2]])

    def _write(self, write: Write, heads: int) -> WriteArguments:
        tokens, cache, scale = write
        is_fp8, per_head = cache.dtype is FLOAT8_E4M3, ceil_div(tokens.cols, self.piece_elements)
        is_narrow = FLOAT32 not in (tokens.dtype, cache.dtype)
        return WriteArguments(
            tokens=StridedFloats.of(tokens),
            cache=Strided.of(cache),
            cache_type=None if is_fp8 else FloatType.of(cache.dtype),
            is_fp8=is_fp8,
            scale=scale.address if scale else None,
            scale_bytes=scale.byte_strides[0] if scale else Int64(0),
            has_vectors=is_narrow and tokens.has_vectors and cache.has_vectors,
            cols=tokens.cols,
            pieces=tokens.rows * heads * per_head,
            pieces_per_head=FastDivmod.of(per_head),
        )

    def _launch(self, problem: WriteProblem) -> Launch:
        writes = [self._write(write, problem.heads) for write in problem.writes]
        blocks = [ceil_div(write.pieces, self.threads) for write in writes]
        slots, page_size = problem.slots, problem.writes[0].cache.rows
        arguments = ScatterArguments(
            writes=writes,
            slots=slots.address,
            slot_bytes=slots.byte_strides[0],
            has_int64_slots=slots.dtype is INT64,
            pool_slots=problem.pages * page_size,
            page_size=FastDivmod.of(page_size),
            heads=FastDivmod.of(problem.heads),
            key_blocks=blocks[0],
        )
        return Launch(self, arguments, sum(blocks))

    def cost(self, problem: WriteProblem, gpu: Gpu) -> Cost:
        seconds = problem.nbytes / (gpu.dram_bandwidth * DRAM_EFFICIENCY)
        return Cost(
            CONSTANTS[gpu.family].launch_seconds + seconds, self._launch(problem).blocks / gpu.sms, "DRAM"
        )

    def launches(self, problem: WriteProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        return [self._launch(problem)]
