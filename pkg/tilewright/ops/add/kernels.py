"""The two kernels of tw.add: templates/add/vector.cu.j2 and tma.cu.j2."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.arguments import Arguments, FastDivmod, MapSpec
from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel, Launch, SlowPath, Workspace
from tilewright.core.matrices import Matrices, Strided
from tilewright.core.sizes import gcd, largest, smallest
from tilewright.core.storage import first_fault, why_no_vectors
from tilewright.core.tile import TMA_ALIGNMENT, TMA_MAX_BOX, VECTOR_BYTES, box_map, ceil_div, tma_refusals
from tilewright.dtypes import FLOAT_DTYPES, DType
from tilewright.hardware import Gpu
from tilewright.ops.add import AddProblem

# Estimates. TMA starts later, since it first fetches its maps, and then asks DRAM for longer runs.
TMA_START_SECONDS = 0.4e-6
ELEMENT_EFFICIENCY, VECTOR_EFFICIENCY, TMA_EFFICIENCY = 0.5, 0.88, 0.9


@dataclass(frozen=True)
class AddKernel(Kernel[AddProblem]):
    op = "add"

    dtype: DType

    @property
    def threads(self) -> int:
        return 128

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.dtype not in FLOAT_DTYPES:
            yield f"there is no {self.dtype} kernel"

    def refusals(self, problem: AddProblem) -> Iterator[str]:
        if problem.a.dtype is not self.dtype:
            yield f"a is {problem.a.dtype}, not {self.dtype}"


@dataclass(frozen=True)
class VectorAddArguments(Arguments):
    has_vectors: bool
    units: int
    cols: int
    units_per_row: FastDivmod
    rows: FastDivmod
    inner_batches: FastDivmod
    a: Strided
    b: Strided
    c: Strided


@dataclass(frozen=True)
class VectorAdd(AddKernel):
    template = "add/vector.cu.j2"
    arguments = VectorAddArguments
    units_each = 2

    @property
    def name(self) -> str:
        return f"add_{self.arch.short}_{self.dtype.short}_vector"

    @property
    def shared_bytes(self) -> int:
        return 0

    def _launch(self, problem: AddProblem) -> Launch:
        has_vectors = all(array.has_vectors for array in problem.arrays)
        units_per_row = ceil_div(problem.c.cols, VECTOR_BYTES // self.dtype.size if has_vectors else 1)
        arguments = VectorAddArguments(
            has_vectors=has_vectors,
            units=math.prod(problem.batches) * problem.c.rows * units_per_row,
            cols=problem.c.cols,
            units_per_row=FastDivmod.of(units_per_row),
            rows=FastDivmod.of(problem.c.rows),
            inner_batches=FastDivmod.of(problem.batches[0]),
            a=Strided.of(problem.a),
            b=Strided.of(problem.b),
            c=Strided.of(problem.c),
        )
        return Launch(self, arguments, ceil_div(arguments.units, self.threads * self.units_each))

    def slow_path(self, problem: AddProblem) -> SlowPath | None:
        return first_fault([why_no_vectors], problem.arrays)

    def cost(self, problem: AddProblem, gpu: Gpu) -> Cost:
        has_vectors = all(array.has_vectors for array in problem.arrays)
        bandwidth = gpu.dram_bandwidth * (VECTOR_EFFICIENCY if has_vectors else ELEMENT_EFFICIENCY)
        return Cost(
            CONSTANTS[gpu.family].launch_seconds + problem.nbytes / bandwidth,
            self._launch(problem).blocks / gpu.sms,
            "DRAM",
        )

    def launches(self, problem: AddProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        return [self._launch(problem)]


@dataclass(frozen=True)
class TmaAddArguments(Arguments):
    a: MapSpec
    b: MapSpec
    c: MapSpec
    tile_rows: int
    tile_cols: int
    tiles_across: FastDivmod
    tiles_down: FastDivmod
    inner_batches: FastDivmod


def _folded(array: Matrices) -> Matrices:
    """A box is at most 256 wide, so a single long row is cut into rows that wide if it can be."""
    cols = gcd(array.cols, TMA_MAX_BOX)
    if array.rows > 1 or cols * array.dtype.size < TMA_ALIGNMENT:
        return array
    return array._replace(rows=array.cols // cols, cols=cols, row_stride=cols * array.col_stride)


@dataclass(frozen=True)
class TmaAdd(AddKernel):
    template = "add/tma.cu.j2"
    arguments = TmaAddArguments
    tma = async_copy = True
    tile_bytes = 8192

    @property
    def name(self) -> str:
        return f"add_{self.arch.short}_{self.dtype.short}_tma"

    @property
    def shared_bytes(self) -> int:
        """Two tiles, and a barrier padded to their alignment."""
        return 2 * self.tile_bytes + VECTOR_BYTES

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.arch.capability < (9, 0):
            yield f"{self.arch} has no TMA"

    def refusals(self, problem: AddProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        for array in problem.arrays:
            yield from tma_refusals(array)
            if array.distinct(problem.batches) != problem.batches:
                yield f"{array.name} repeats its matrices, and a tensor map has no stride of 0"
        if problem.c.cols * self.dtype.size % TMA_ALIGNMENT:
            yield "TMA would overrun a row that does not end on 16 bytes"

    def _tile(self, c: Matrices) -> tuple[int, int]:
        """Rows and columns: as wide as the arrays, within what a box can be."""
        elements = self.tile_bytes // self.dtype.size
        cols = smallest(largest(1 << (c.cols - 1).bit_length(), elements // TMA_MAX_BOX), TMA_MAX_BOX)
        return elements // cols, cols

    def _grid(self, c: Matrices) -> tuple[int, int]:
        rows, cols = self._tile(c)
        return ceil_div(c.rows, rows), ceil_div(c.cols, cols)

    def cost(self, problem: AddProblem, gpu: Gpu) -> Cost:
        tiles = math.prod(self._grid(_folded(problem.c))) * math.prod(problem.batches)
        # A part of a tile holds its block and its shared memory for as long as a whole one.
        seconds = 3 * tiles * self.tile_bytes / (gpu.dram_bandwidth * TMA_EFFICIENCY)
        return Cost(
            CONSTANTS[gpu.family].launch_seconds + TMA_START_SECONDS + seconds, tiles / gpu.sms, "DRAM"
        )

    def launches(self, problem: AddProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        result = _folded(problem.c)
        (rows, cols), (down, across) = self._tile(result), self._grid(result)
        a, b, c = (box_map(_folded(array), problem.batches, rows, cols) for array in problem.arrays)
        divisors = map(FastDivmod.of, (across, down, problem.batches[0]))
        arguments = TmaAddArguments(a, b, c, rows, cols, *divisors)
        return [Launch(self, arguments, down * across * math.prod(problem.batches))]
