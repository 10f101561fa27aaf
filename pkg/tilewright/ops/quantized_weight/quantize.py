"""The kernel that rounds weights to codes: templates/quantized_weight/quantize.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.config import Config
from tilewright.core import quantized
from tilewright.core.arguments import Address, Arguments, FastDivmod, FloatType, Int64
from tilewright.core.checks import check_choice
from tilewright.core.cost import start_seconds
from tilewright.core.hints import ArrayLike
from tilewright.core.kernel import Cost, Launch, Workspace
from tilewright.core.layout import Layout
from tilewright.core.lowering import Operand, Output
from tilewright.core.matrices import Matrices, StridedFloats, as_matrices
from tilewright.core.pieces import PieceKernel
from tilewright.core.quantized import FORMATS, GROUP_SIZES, WHOLE_ROW, Quantized, WeightFormat
from tilewright.core.tile import WARP_THREADS, ceil_div, round_up
from tilewright.dtypes import FLOAT32, FLOAT_DTYPES, UINT8
from tilewright.errors import ShapeError
from tilewright.hardware import Gpu
from tilewright.ops.quantized_weight.checkpoints import (
    FP8_BLOCK,
    MX_GROUP,
    NV_GROUP,
    Checkpoint,
    require_size,
)
from tilewright.runtime.op import Op

# What the largest magnitude becomes. For int4 it lies midway between those of the two signs; for NVFP4 it is
# that of a code times that of a scale.
LARGEST_CODES = {"int4": 7.5, "mxfp4": 6.0, "nvfp4": 6.0 * 448, "fp8": 448.0}


def checkpoint_for(weight: Layout, format: Any, group_size: Any) -> Checkpoint:
    """What `quantize` makes of such weights."""
    check_choice("format", format, FORMATS)
    if len(weight.shape) not in (2, 3) or weight.dtype not in FLOAT_DTYPES or not weight.size:
        raise ShapeError(
            f"weight is {weight.dtype} {weight.shape}; it must be [N, K] or [E, N, K], not empty, in "
            "float16, bfloat16 or float32"
        )
    require_size(weight.shape)
    k, own = weight.shape[-1], {"mxfp4": MX_GROUP, "nvfp4": NV_GROUP}.get(format)
    allowed = (own, FP8_BLOCK) if own else (*(GROUP_SIZES if format == "int4" else [FP8_BLOCK]), k, None)
    if not (group_size is None or type(group_size) is int) or group_size not in allowed:
        sizes = own or f"{', '.join(map(str, allowed[:-2]))}, or None for a whole row"
        raise ShapeError(f"group_size is {group_size!r}; for {format} it must be {sizes}")
    if own and k % own:
        raise ShapeError(f"weight is {weight.shape}; {format} needs a K that is a multiple of {own}")

    size = own or (group_size if group_size in GROUP_SIZES and format != "fp8" else WHOLE_ROW)
    if format == "fp8" and group_size == FP8_BLOCK:
        dtype = Quantized.of(format, weight.shape, FP8_BLOCK, FLOAT32, quantized.BLOCKS)
        return Checkpoint(dtype, block_rows=FP8_BLOCK)
    flag = quantized.ROW_FACTORS if format == "nvfp4" else None
    return Checkpoint(Quantized.of(format, weight.shape, size, weight.dtype, flag))


def layouts_for(checkpoint: Checkpoint) -> tuple[Layout, Layout, Layout | None]:
    """Of its codes, its scales and its factors. A row of codes holds whole pairs."""
    dtype = checkpoint.dtype
    experts, (n, k) = dtype.matrices, dtype.shape[-2:]
    scales = experts, ceil_div(n, checkpoint.block_rows), ceil_div(k, dtype.group_size or k)
    return (
        Layout.dense(UINT8, (experts, n, round_up(k, 2) * dtype.bits // 8)),
        Layout.dense(dtype.scale_dtype, scales),
        Layout.dense(FLOAT32, (experts, n, 1)) if dtype.format == "nvfp4" else None,
    )


def quantize(
    weight: ArrayLike,
    codes: ArrayLike,
    scales: ArrayLike,
    factors: ArrayLike | None,
    *,
    checkpoint: Checkpoint,
    config: Config | None = None,
) -> None:
    """Fills arrays that have the layouts of `layouts_for`."""
    QUANTIZE.run((weight, codes, scales, factors), (checkpoint, config), None, None)


@dataclass(frozen=True)
class QuantizeProblem:
    checkpoint: Checkpoint
    weights: Matrices
    codes: Operand
    scales: Address
    factors: Address | None

    op, flops = "quantized_weight", 0

    def nominal(self, tile_m: int) -> QuantizeProblem:
        return self

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes((self.checkpoint.dtype.matrices, 1)) + self.codes.layout.size

    @property
    def key(self) -> str:
        return f"quantize {self.weights.dtype}>{self.checkpoint.dtype}"


def _lower(
    weight: Operand,
    codes: Operand,
    scales: Operand,
    factors: Operand | None,
    out: Output,
    *,
    checkpoint: Checkpoint,
) -> list[QuantizeProblem]:
    weights, own = as_matrices(weight, batch_axis=0), factors and Address(factors.slot)
    return [QuantizeProblem(checkpoint, weights, codes, Address(scales.slot), own)]


QUANTIZE = Op(quantize, _lower, returns=(), mutates=("codes", "scales", "factors"), public=False, varying={})


@dataclass(frozen=True)
class QuantizeArguments(Arguments):
    """A region is the weights that share one scale."""

    weights: StridedFloats
    n: int
    k: int
    format: WeightFormat
    largest_code: float
    region_rows: int
    region_cols: int
    regions: int
    regions_across: FastDivmod
    regions_down: FastDivmod
    scales: Address
    scale_bytes: int
    scale_type: FloatType | None
    codes: Address | None  # without them, it finds only scales
    code_row_bytes: Int64
    global_scales: Address | None


@dataclass(frozen=True)
class Quantize(PieceKernel[QuantizeProblem]):
    op = "quantized_weight"
    template = "quantized_weight/quantize.cu.j2"
    arguments = QuantizeArguments

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_quantize"

    def refusals(self, problem: object) -> Iterator[str]:
        if not isinstance(problem, QuantizeProblem):
            yield "it only quantises"

    def cost(self, problem: QuantizeProblem, gpu: Gpu) -> Cost:
        return Cost(start_seconds(gpu) + problem.nbytes / gpu.dram_bandwidth, 1, "DRAM")

    def launches(self, problem: QuantizeProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        """NVFP4's first launch finds each row's global scale."""
        dtype, weights, rows = problem.checkpoint.dtype, problem.weights, problem.checkpoint.block_rows

        def launch(cols: int, scales: Address, writes_codes: bool) -> Launch:
            across, down = ceil_div(weights.cols, cols), ceil_div(weights.rows, rows)
            scale_dtype = dtype.scale_dtype if writes_codes else FLOAT32
            arguments = QuantizeArguments(
                weights=StridedFloats.of(weights),
                n=weights.rows,
                k=weights.cols,
                format=WeightFormat[dtype.format.upper()],
                largest_code=LARGEST_CODES[dtype.format],
                region_rows=rows,
                region_cols=cols,
                regions=dtype.matrices * down * across,
                regions_across=FastDivmod.of(across),
                regions_down=FastDivmod.of(down),
                scales=scales,
                scale_bytes=scale_dtype.size,
                scale_type=FloatType.of(scale_dtype) if scale_dtype in FLOAT_DTYPES else None,
                codes=Address(problem.codes.slot) if writes_codes else None,
                code_row_bytes=Int64(problem.codes.layout.shape[-1]),
                global_scales=problem.factors if writes_codes else None,
            )
            return Launch(self, arguments, ceil_div(arguments.regions * WARP_THREADS, self.threads))

        first = [launch(weights.cols, problem.factors, False)] if problem.factors else []
        return [*first, launch(dtype.group_size or weights.cols, problem.scales, True)]
