"""Decodes whole weights: for their user, or into the workspace of a kernel that takes 16-bit ones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.core.arguments import Address, Arguments, FastDivmod
from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Launch, Workspace
from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.matrices import Matrices, StridedFloats
from tilewright.core.pieces import PieceKernel
from tilewright.core.quantized import WIDE, Quantized, WeightPacking
from tilewright.core.tile import ceil_div, round_up
from tilewright.dtypes import FLOAT16
from tilewright.gemm.packing import SECTOR_BYTES
from tilewright.hardware import MMA_SYNC, Gpu

MOST_WORKSPACE_BYTES = 1 << 30  # for one weight, where a kernel could decode it instead

P = TypeVar("P")


@dataclass(frozen=True)
class DequantizeProblem:
    packed: Address
    dtype: Quantized
    out: Matrices  # the experts are its inner batch axis

    op, flops, batch_invariant = "quantized_weight", 0, True

    def nominal(self, tile_m: int) -> DequantizeProblem:
        return self

    @property
    def out_bytes(self) -> int:
        return self.out.nbytes((self.dtype.matrices, 1))

    @property
    def nbytes(self) -> int:
        return self.dtype.storage.size + self.out_bytes

    @property
    def key(self) -> str:
        return f"dequantize {self.dtype}>{self.out.dtype} {self.out.layout_key}"

    def seconds(self, gpu: Gpu) -> float:
        """Values that stay in L2 need not reach DRAM before the next kernel has read them."""
        constants = CONSTANTS[MMA_SYNC]
        stays = self.out_bytes <= gpu.l2_bytes * constants.usable_l2
        dram = (self.nbytes - stays * self.out_bytes) / CONSTANTS[gpu.family].dram_bandwidth(gpu)
        return constants.auxiliary_seconds + max(dram, self.nbytes / constants.l2_bandwidth(gpu))


def rounding_refusals(problem: Any) -> Iterator[str]:
    """Why its quantised weights must not be rounded to the type of its activations."""
    if WIDE in problem.b.dtype.flags and problem.a.dtype is FLOAT16:
        yield f"{problem.b.name} has a scale over 2^13, and would overflow float16 if it were dequantised"


def refusals(problem: Any) -> Iterator[str]:
    """Why it must go to a kernel that decodes."""
    yield from rounding_refusals(problem)
    if problem.can_decode:
        if problem.batch_invariant:
            yield "batch_invariant=True keeps quantised weights to the kernel that decodes them in registers"
        if math.prod(problem.b.dtype.shape) * problem.a.dtype.size > MOST_WORKSPACE_BYTES:
            yield f"{problem.b.name} would take over {MOST_WORKSPACE_BYTES >> 30} GiB of workspace"


def dequantized(problem: P, workspace: Workspace) -> tuple[P, list[DequantizeProblem]]:
    """A GEMM's problem with weights of its activations' dtype in the workspace, and what puts them there."""
    given: Any = problem
    dtype, copies, decodings = given.a.dtype, {}, []
    for field in dataclasses.fields(given):
        weights = getattr(problem, field.name)
        if type(weights) is Matrices and isinstance(weights.dtype, Quantized):
            pitch = round_up(weights.cols, SECTOR_BYTES // dtype.size)
            matrix, count = weights.rows * pitch, weights.dtype.matrices
            copies[field.name] = copy = weights._replace(
                address=workspace.reserve(count * matrix * dtype.size),
                alignment=WIDEST_ALIGNMENT,
                dtype=dtype,
                row_stride=pitch if weights.rows > 1 else 0,
                batch_strides=(matrix if count > 1 else 0, 0),
            )
            decodings.append(DequantizeProblem(weights.address, weights.dtype, copy))
    return dataclasses.replace(given, **copies), decodings


@dataclass(frozen=True)
class DequantizeArguments(Arguments):
    packed: Address
    packing: WeightPacking
    out: StridedFloats
    has_vectors: bool
    n: int
    k: int
    panels: FastDivmod
    bands: FastDivmod


@dataclass(frozen=True)
class Dequantize(PieceKernel[DequantizeProblem]):
    op = "quantized_weight"
    template = "gemm/quantized/dequantize.cu.j2"
    arguments = DequantizeArguments
    band_rows = 32  # a block takes one panel of these

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_dequantize"

    def refusals(self, problem: object) -> Iterator[str]:
        if not isinstance(problem, DequantizeProblem):
            yield "it only dequantises"

    def cost(self, problem: DequantizeProblem, gpu: Gpu) -> Cost:
        return Cost(problem.seconds(gpu), self.launch(problem).blocks / gpu.sms, "DRAM")

    def launches(self, problem: DequantizeProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        return [self.launch(problem)]

    def launch(self, problem: DequantizeProblem) -> Launch:
        dtype, out = problem.dtype, problem.out
        bands = ceil_div(out.rows, self.band_rows)
        arguments = DequantizeArguments(
            packed=problem.packed,
            packing=WeightPacking.of(dtype),
            out=StridedFloats.of(out),
            has_vectors=out.has_vectors and out.dtype.size == 2,
            n=out.rows,
            k=out.cols,
            panels=FastDivmod.of(dtype.panels),
            bands=FastDivmod.of(bands),
        )
        return Launch(self, arguments, dtype.matrices * bands * dtype.panels)
