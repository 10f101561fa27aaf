"""An op of your own, whole: `make wheel KERNELS=examples/own_kernels` ships it as tilewright.contrib."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.config import Config
from tilewright.core.arguments import Arguments, FastDivmod, MapSpec
from tilewright.core.call import Call
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.layout import Layout
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Axis, Matrices, matrices_of
from tilewright.core.row import Row
from tilewright.core.samples import Expected, Samples, Window
from tilewright.core.space import Space
from tilewright.core.tile import TMA_ALIGNMENT, Tile, ceil_div, tma_refusals
from tilewright.dtypes import FLOAT32
from tilewright.errors import ShapeError
from tilewright.hardware import Arch, Gpu
from tilewright.runtime.op import Op

ONE_MATRIX = (1, 1)


# 1. The function, and the problem that it lowers to.


def transpose(x: Any, *, out: Any = None, config: Config | None = None, stream: Any = None) -> Any:
    """A transposed copy of a float32 matrix."""
    return TRANSPOSE.run((x,), (config,), out, stream)


@dataclass(frozen=True)
class TransposeProblem:
    x: Matrices
    out: Matrices
    op = "transpose"
    flops = 0

    @property
    def nbytes(self) -> int:
        return 2 * self.x.nbytes(ONE_MATRIX)

    @property
    def key(self) -> str:
        return f"transpose {self.x.rows}x{self.x.cols}"


def _matrix(operand: Operand) -> Matrices:
    sizes, strides = (*operand.layout.shape, *ONE_MATRIX), (*operand.layout.strides, 0, 0)
    axes: Any = [Axis(size, (stride,)) for size, stride in zip(sizes, strides, strict=True)]
    return matrices_of(operand, 0, 0, axes)


def _results(x: Operand) -> list[Result]:
    return [Result(FLOAT32, x.layout.shape[::-1])]


def _lower(x: Operand, out: Output) -> list[TransposeProblem]:
    if x.layout.dtype is not FLOAT32 or len(x.layout.shape) != 2:
        raise ShapeError(f"x is {x.layout.dtype} {x.layout.shape}; it must be a float32 matrix")
    (result,) = out.results
    return [TransposeProblem(_matrix(x), _matrix(result))] if x.layout.size else []


TRANSPOSE = Op(transpose, _lower, _results)


# 2. The kernel, and the variants of it that ship.


@dataclass(frozen=True)
class TransposeArguments(Arguments):
    x: MapSpec
    out: MapSpec
    tiles_across: FastDivmod


@dataclass(frozen=True)
class TmaTranspose(Kernel[TransposeProblem]):
    op = "transpose"
    template = "transpose.cu.j2"
    arguments = TransposeArguments

    side: int

    @property
    def name(self) -> str:
        return f"transpose_{self.arch.short}_{self.side}x{self.side}"

    @property
    def tile(self) -> Tile:
        return Tile(FLOAT32, self.side, self.side)

    @property
    def threads(self) -> int:
        """Each turns a square of 4 x 4."""
        return (self.side // 4) ** 2

    @property
    def shared_bytes(self) -> int:
        """Two tiles, and a barrier padded to their alignment."""
        return 2 * self.tile.nbytes + 8 * self.tile.swizzle_bytes

    def refusals(self, problem: TransposeProblem) -> Iterator[str]:
        yield from (*tma_refusals(problem.x), *tma_refusals(problem.out))
        if problem.out.cols * FLOAT32.size % TMA_ALIGNMENT:
            yield "TMA would overrun a row that does not end on 16 bytes"

    def _grid(self, problem: TransposeProblem) -> tuple[int, int]:
        return ceil_div(problem.x.rows, self.side), ceil_div(problem.x.cols, self.side)

    def cost(self, problem: TransposeProblem, gpu: Gpu) -> Cost:
        down, across = self._grid(problem)
        return Cost(
            down * across * 2 * self.tile.nbytes / gpu.dram_bandwidth, down * across / gpu.sms, "DRAM"
        )

    def launches(self, problem: TransposeProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        down, across = self._grid(problem)
        x, out = (self.tile.tensor_map(matrix, ONE_MATRIX) for matrix in (problem.x, problem.out))
        return [Launch(self, TransposeArguments(x, out, FastDivmod.of(across)), down * across)]


def baseline(arch: Arch) -> Iterator[tuple[TmaTranspose]]:
    if arch.capability >= (9, 0):
        yield (TmaTranspose(arch, side=64),)


SPACE = Space(candidates=baseline, baseline=baseline)


# 3. Its workload row, its cases and their right answer, for `explain`, `check` and `make tune`.


@dataclass(frozen=True, kw_only=True)
class TransposeRow(Row):
    m: int
    n: int

    def call(self) -> Call:
        return TRANSPOSE.describe(Layout.dense(FLOAT32, (self.m, self.n)))


def cases(kernel: TmaTranspose, gpu: Gpu) -> Iterator[Call]:
    for m, n in ((kernel.side - 4, kernel.side + 4), (3 * kernel.side, 2 * kernel.side)):
        yield TransposeRow(m=m, n=n).call()


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    return Expected(operands[0].T[window].numpy().astype("float64"), tolerance=0.0)


SAMPLES = Samples(TransposeRow, cases, reference)
