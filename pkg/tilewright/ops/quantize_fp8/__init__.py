"""tw.quantize_fp8."""

from __future__ import annotations

from tilewright.config import Config
from tilewright.core.checks import MAX_EXTENT, check_choice, require_dtype
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import leading_axes
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32, FLOAT_DTYPES
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.fp8 import SCALE_BLOCK, QuantizeProblem
from tilewright.runtime.op import Op


def quantize_fp8(
    x: ArrayLike, *, scales: str = "block", config: Config | None = None, stream: StreamLike = None
) -> tuple[AnyArray, AnyArray]:
    """Rounds `x` to fp8 codes and float32 scales, in the shapes that `scaled_matmul` takes for its `a`.

    A scale is the largest magnitude among its elements over 448, and at least 2^-100. A code is the
    float8_e4m3fn nearest to `x / scale`. If an element is NaN or infinite, its scale is NaN, and so are all
    the codes that share that scale.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32.
        scales: "block" for one to each 128 elements along K, or "row" for one to all K.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        The codes, `[..., K]` in float8_e4m3fn, and the scales, `[..., ceil(K/128)]` or `[..., 1]` in float32.

    Raises:
        ShapeError: `x` has no axis, or `scales` is invalid.
        UnsupportedError: No kernel in this wheel takes this dtype or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> codes, scale = tw.quantize_fp8(tw.zeros((16, 256), "bfloat16"))
        >>> codes.dtype, scale.shape
        ('float8_e4m3fn', (16, 2))
    """
    results: tuple[AnyArray, AnyArray] = QUANTIZE_FP8.run((x,), (scales, config), None, stream)
    return results


def _results(x: Operand, scales: str) -> list[Result]:
    *leading, k = x.layout.shape
    count = (k + SCALE_BLOCK - 1) // SCALE_BLOCK if scales == "block" else 1
    return [Result(FLOAT8_E4M3, x.layout.shape), Result(FLOAT32, (*leading, count))]


def _lower(x: Operand, out: Output, *, scales: str) -> list[QuantizeProblem]:
    check_choice("scales", scales, ("block", "row"))
    require_dtype(x, FLOAT_DTYPES)
    if not x.layout.shape:
        raise ShapeError("x is a scalar; it must be [..., K]")
    if x.layout.shape[-1] > MAX_EXTENT:
        raise UnsupportedError(f"x is {x.layout.shape}; K may be at most {MAX_EXTENT}")
    codes, scale = out.results
    if scale.layout.size == 0:
        return []
    (rows, code_rows, scale_rows), batches = leading_axes((x, codes, scale), out)
    return [QuantizeProblem(rows, code_rows, scale_rows, batches, scales == "block")]


QUANTIZE_FP8 = Op(quantize_fp8, _lower, _results, returns=("codes", "scale"))
