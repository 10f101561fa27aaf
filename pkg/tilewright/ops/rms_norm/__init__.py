"""tw.rms_norm."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.config import Config
from tilewright.core import matrices
from tilewright.core.checks import MAX_EXTENT, checked_float, require_dtype, require_shape
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Axis, Matrices
from tilewright.dtypes import FLOAT_DTYPES
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime.op import Op

# The kernel counts columns in 31 bits, and its last pass reaches past the end.
MAX_WIDTH = 1 << 30


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes `x / sqrt(mean(x * x) + eps) * (weight + weight_offset)` along the last axis, in float32.

    Args:
        x: `[..., N]`, with any strides, in float16, bfloat16 or float32.
        weight: `[N]`, in any of the three dtypes, or None to multiply by nothing.
        eps: A number from 0 up.
        weight_offset: Added to the weight in float32. Gemma's is 1.
        out: An array of the shape and dtype of `x` to write to. It may be the very same view as `x`.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        The result, rounded once to the dtype of `x`, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The operands' shapes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> x, weight = tw.asarray([[3, -3], [8, 8]], "float16"), tw.asarray([1, 2], "float16")
        >>> tw.rms_norm(x, weight).numpy().tolist()
        [[1.0, -2.0], [1.0, 2.0]]
    """
    return RMS_NORM.run((x, weight), (eps, weight_offset, config), out, stream)


@dataclass(frozen=True)
class NormProblem:
    x: Matrices
    weight: Matrices | None  # one row
    out: Matrices
    batches: tuple[int, int]  # inner, outer
    eps: float
    weight_offset: float

    op = "rms_norm"
    batch_invariant = True  # whatever the config

    def nominal(self, tile_m: int) -> NormProblem:
        """See PieceKernel.cost."""
        return self

    @property
    def arrays(self) -> list[Matrices]:
        return [self.x, self.out, *filter(None, [self.weight])]

    @property
    def lines(self) -> int:
        """The rows of all its matrices."""
        return math.prod(self.batches) * self.x.rows

    @property
    def flops(self) -> int:
        return 4 * self.lines * self.x.cols

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes(self.batches) for array in self.arrays)

    @property
    def key(self) -> str:
        weight = f"{self.weight.dtype.short} {self.weight.layout_key}" if self.weight else "none"
        return (
            f"rms_norm {self.x.dtype} {self.lines}x{self.x.cols} "
            f"x={self.x.layout_key} weight={weight} out={self.out.layout_key}"
        )


def _results(x: Operand) -> list[Result]:
    return [Result(x.layout.dtype, x.layout.shape)]


def _lower(
    x: Operand, weight: Operand | None, out: Output, *, eps: float, weight_offset: float
) -> list[NormProblem]:
    require_dtype(x, FLOAT_DTYPES)
    if not (shape := x.layout.shape):
        raise ShapeError("x is (); it must be [..., N]")
    eps, weight_offset = checked_float("eps", eps, least=0), checked_float("weight_offset", weight_offset)
    if weight:
        require_dtype(weight, FLOAT_DTYPES)
        require_shape(weight, "one for each column of x", shape[-1:])
    elif weight_offset:
        raise ShapeError(f"weight_offset is {weight_offset}; it must be 0 when there is no weight")
    (result,) = out.results
    if result.layout.size == 0:
        return []
    if shape[-1] > MAX_WIDTH or math.prod(shape[:-1]) > MAX_EXTENT:
        raise UnsupportedError(f"x is {shape}; it may have at most {MAX_EXTENT} rows, of 2^30 columns")

    *leading, cols = map(Axis, shape, zip(x.layout.strides, result.layout.strides, strict=True))
    (rows, inner, outer), operands = matrices.kernel_batches(
        matrices.merge_axes(leading), (x, result), out, 3
    )
    source, target = (
        matrices.matrices_of(operand, index, 0, (rows, cols, inner, outer))
        for index, operand in enumerate(operands)
    )
    gains = matrices.as_matrices(weight).transposed if weight else None
    return [NormProblem(source, gains, target, (inner.size, outer.size), eps, weight_offset)]


RMS_NORM = Op(
    rms_norm,
    _lower,
    _results,
    replaces=("x",),
    varying={"x": slice(-1), "out": slice(-1), "weight": slice(0)},
)
