"""An fp8 matmul as its kernels take it, and the quantisation that makes such operands."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tilewright.core.checks import MAX_EXTENT
from tilewright.core.kernel import Workspace
from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.matrices import Matrices
from tilewright.core.sizes import nominal_size
from tilewright.core.tile import ceil_div, round_up
from tilewright.dtypes import FLOAT8_E4M3, FLOAT8_E8M0, FLOAT32, FLOAT_DTYPES, DType
from tilewright.errors import UnsupportedError
from tilewright.gemm.problem import MatmulProblem

SCALE_BLOCK = 128
SCALE_DTYPES = (*FLOAT_DTYPES, FLOAT8_E8M0)


@dataclass(frozen=True)
class ScaledMatmulProblem(MatmulProblem):
    """scale_a is [m, 1] and scale_b [n, 1], with a stride of 0 for a scalar.

    If `blockwise`, they are [m, k / 128] and [n / 128, k / 128] instead. Each has one of SCALE_DTYPES,
    and no batch axis: all the batches share them.
    """

    scale_a: Matrices
    scale_b: Matrices
    blockwise: bool
    quantizing: QuantizeProblem | None = field(default=None, kw_only=True)  # what first makes a and scale_a
    row_op: str = field(default="scaled_matmul", kw_only=True)  # whose workload rows and samples describe it

    @property
    def op(self) -> str:
        return "scaled_matmul"

    @property
    def has_narrow_scales(self) -> bool:
        return self.scale_a.dtype is not FLOAT32 or self.scale_b.dtype is not FLOAT32

    @property
    def key(self) -> str:
        kind = ("block" if self.blockwise else "row") + "+narrow" * self.has_narrow_scales
        return f"{super().key} scales={kind}{'+quantize' * bool(self.quantizing)}"


@dataclass(frozen=True)
class QuantizeProblem:
    """x and codes are [m, k] in each batch. scale is [m, 1], or if `blockwise` [m, k / 128].

    Any further columns of the codes, up to the end of the last block, get zeros.
    """

    x: Matrices
    codes: Matrices
    scale: Matrices
    batches: tuple[int, int]  # inner, outer
    blockwise: bool
    token_rows: int = 1  # a plan serves a range of tokens, and each has this many rows

    op, flops, batch_invariant = "quantize_fp8", 0, True

    def __post_init__(self) -> None:
        if self.groups > MAX_EXTENT:
            raise UnsupportedError(f"{self.x.name} needs {self.groups} scales; the limit is {MAX_EXTENT}")

    def nominal(self, tile_m: int) -> QuantizeProblem:
        rows = nominal_size(self.x.rows // self.token_rows) * self.token_rows
        x, codes, scale = (one._replace(rows=rows) for one in (self.x, self.codes, self.scale))
        return replace(self, x=x, codes=codes, scale=scale)

    @property
    def groups(self) -> int:
        """Of elements that share a scale."""
        return self.batches[0] * self.batches[1] * self.x.rows * self.scale.cols

    @property
    def kind(self) -> str:
        return "block" if self.blockwise else "row"

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes(self.batches) for array in (self.x, self.codes, self.scale))

    @property
    def key(self) -> str:
        x, (inner, outer) = self.x, self.batches
        return (
            f"{self.op} {x.dtype} {inner * outer}x{x.rows}x{x.cols} x={x.layout_key} "
            f"codes={self.codes.layout_key} scales={self.kind}"
        )


def quantize_into(
    scratch: Workspace, x: Matrices, blockwise: bool, batches: tuple[int, int] = (1, 1)
) -> QuantizeProblem:
    """For an op that quantises its own activations.

    Its `codes` and `scale` lie in the scratch, and repeat along any batch axis that x repeats along.
    Each row of codes starts and ends on 16 bytes, so every loader takes it.
    """
    inner, outer = x.distinct(batches)

    def reserve(dtype: DType, cols: int) -> Matrices:
        matrix = x.rows * cols
        address = scratch.reserve(outer * inner * matrix * dtype.size)
        strides = matrix * (inner > 1), inner * matrix * (outer > 1)
        return Matrices(x.name, address, WIDEST_ALIGNMENT, dtype, x.rows, cols, cols, int(cols > 1), strides)

    codes = reserve(FLOAT8_E4M3, round_up(x.cols, WIDEST_ALIGNMENT))
    scales = ceil_div(x.cols, SCALE_BLOCK) if blockwise else 1
    return QuantizeProblem(x, codes, reserve(FLOAT32, scales), (inner, outer), blockwise)
