"""The kernel that packs a checkpoint's arrays: templates/quantized_weight/repack.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.config import Config
from tilewright.core.arguments import Address, Arguments, FastDivmod, FloatType, Int64
from tilewright.core.hints import ArrayLike
from tilewright.core.kernel import Launch, Workspace
from tilewright.core.layout import inverse
from tilewright.core.lowering import Operand, Output
from tilewright.core.matrices import Strided, broadcast_strides
from tilewright.core.pieces import PieceKernel
from tilewright.core.quantized import WeightPacking
from tilewright.core.tile import WARP_THREADS, ceil_div
from tilewright.dtypes import FLOAT_DTYPES
from tilewright.hardware import Gpu
from tilewright.ops.quantized_weight.checkpoints import Checkpoint, Nibbles
from tilewright.runtime.op import Op

RUN_ELEMENTS = 16  # MXFP4's blocks have an axis of so many bytes


def repack(
    codes: ArrayLike,
    scales: ArrayLike,
    zeros: ArrayLike | None,
    factors: ArrayLike | None,
    packed: ArrayLike,
    *,
    checkpoint: Checkpoint,
    config: Config | None = None,
) -> None:
    """Fills `packed` from arrays that checkpoints.py has passed."""
    REPACK.run((codes, scales, zeros, factors, packed), (checkpoint, config), None, None)


@dataclass(frozen=True)
class RepackProblem:
    checkpoint: Checkpoint
    codes: Operand
    scales: Operand
    zeros: Operand | None
    factors: Operand | None
    packed: Address

    op, flops = "quantized_weight", 0

    @property
    def nbytes(self) -> int:
        return 2 * self.checkpoint.dtype.storage.size

    @property
    def key(self) -> str:
        return f"repack {self.checkpoint.dtype}"


def _lower(
    codes: Operand,
    scales: Operand,
    zeros: Operand | None,
    factors: Operand | None,
    packed: Operand,
    out: Output,
    *,
    checkpoint: Checkpoint,
) -> list[RepackProblem]:
    return [RepackProblem(checkpoint, codes, scales, zeros, factors, Address(packed.slot))]


REPACK = Op(repack, _lower, returns=(), mutates=("packed",), public=False, varying={})


@dataclass(frozen=True)
class Source(Arguments):
    array: Strided
    run_bytes: Int64  # from each 16 columns to the next
    element_bytes: int
    nibble_shift: int  # an element has 2^this values, or is one
    packs_rows: bool
    places: int  # of each value, a nibble that says which nibble it is
    addend: int

    @staticmethod
    def of(operand: Operand, nibbles: Nibbles | None = None) -> Source:
        layout, size = operand.layout, operand.layout.dtype.size
        steps = broadcast_strides(layout.shape, layout.byte_strides, 3)
        expert, row, *run, col = map(Int64, steps)
        packs_rows, order, addend = nibbles or Nibbles()
        return Source(
            Strided(Address(operand.slot), row, col, expert, Int64(0)),
            run_bytes=run[0] if run else Int64(RUN_ELEMENTS * col),
            element_bytes=size,
            nibble_shift=size.bit_length() if nibbles else 0,
            packs_rows=packs_rows,
            places=sum(place << 4 * value for value, place in enumerate(inverse(order))),
            addend=addend,
        )


@dataclass(frozen=True)
class RepackArguments(Arguments):
    codes: Source
    scales: Source
    zeros: Source | None
    factors: Source | None
    scale_type: FloatType | None
    block_shift: int  # from a row to that of its scales
    half_rows: int
    half_blocks: int
    packed: Address
    packing: WeightPacking
    used_bytes: Int64  # of each matrix
    gap_bytes: int
    n: int
    k: int
    panels: int
    bands: FastDivmod


@dataclass(frozen=True)
class Repack(PieceKernel[RepackProblem]):
    op = "quantized_weight"
    template = "quantized_weight/repack.cu.j2"
    arguments = RepackArguments

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_repack"

    @property
    def threads(self) -> int:
        return 256

    def refusals(self, problem: object) -> Iterator[str]:
        if not isinstance(problem, RepackProblem):
            yield "it only repacks"

    def launches(self, problem: RepackProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        checkpoint, scale_dtype = problem.checkpoint, problem.scales.layout.dtype
        dtype, block_rows = checkpoint.dtype, checkpoint.block_rows
        (n, k), bands = dtype.shape[-2:], dtype.rows * WARP_THREADS // self.threads
        arguments = RepackArguments(
            codes=Source.of(problem.codes, checkpoint.codes if dtype.bits == 4 else None),
            scales=Source.of(problem.scales),
            zeros=problem.zeros and Source.of(problem.zeros, checkpoint.zeros),
            factors=problem.factors and Source.of(problem.factors),
            scale_type=FloatType.of(scale_dtype) if scale_dtype in FLOAT_DTYPES else None,
            block_shift=block_rows.bit_length() - 1,
            half_rows=checkpoint.half_rows,
            half_blocks=ceil_div(checkpoint.half_rows, block_rows),
            packed=problem.packed,
            packing=WeightPacking.of(dtype),
            used_bytes=Int64(dtype.used_bytes),
            gap_bytes=dtype.matrix_bytes - dtype.used_bytes,
            n=n,
            k=k,
            panels=dtype.panels,
            bands=FastDivmod.of(bands),
        )
        return [Launch(self, arguments, dtype.matrices * bands)]
