"""tw.scaled_matmul."""

from __future__ import annotations

from typing import Any

from tilewright.config import Config
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.hints import AnyArray, ArrayLike, DTypeLike, StreamLike
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import as_matrices, leading_axes
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32, as_dtype
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.gemm.fp8 import SCALE_BLOCK, SCALE_DTYPES, ScaledMatmulProblem
from tilewright.gemm.problem import check_bias, check_operands, product_results
from tilewright.runtime.op import Op


def scaled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    scale_a: ArrayLike,
    scale_b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike = "bfloat16",
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes `(scale_a * a) @ (scale_b * b) + bias` for fp8 matrices.

    The scales are arrays, never Python numbers, each in float32, bfloat16, float16 or float8_e8m0fnu. Scales
    for a whole tensor can be mixed with scales for rows or columns; if one operand has scales for blocks,
    both must. The fast kernels need K contiguous in both operands, so pass `weight.T` of a weight that is
    stored as `[N, K]`. Others are copied first.

    Args:
        a: `[..., K]`, in float8_e4m3fn.
        b: `[K, N]`, in float8_e4m3fn.
        scale_a: One element, `[..., 1]` for rows, or `[..., ceil(K/128)]` for blocks.
        scale_b: One element, `[1, N]` for columns, or `[ceil(K/128), ceil(N/128)]` for blocks.
        bias: `[N]`, in float16, bfloat16 or float32.
        out_dtype: float16, bfloat16 or float32.
        out: An array of the result's shape and dtype to write to. It must overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[..., N]`, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The shapes do not match, or a scale has another dtype.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> x, weight = tw.zeros((16, 128), "float8_e4m3fn"), tw.zeros((32, 128), "float8_e4m3fn")
        >>> scale = tw.asarray([0.5], "float32")
        >>> tw.scaled_matmul(x, weight.T, scale, scale).dtype
        'bfloat16'
    """
    return SCALED_MATMUL.run((a, b, scale_a, scale_b, bias), (out_dtype, config), out, stream)


def _results(a: Operand, b: Operand, out_dtype: DTypeLike) -> list[Result]:
    return product_results(a, b, as_dtype(out_dtype))


def _lower(
    a: Operand,
    b: Operand,
    scale_a: Operand,
    scale_b: Operand,
    bias: Operand | None,
    out: Output,
    *,
    out_dtype: Any,
    config: Config,
) -> list[ScaledMatmulProblem]:
    if len(b.layout.shape) != 2:
        raise ShapeError(f"b is {b.layout.shape}; it must have two axes")
    check_operands(a, b, (FLOAT8_E4M3,))
    for scale in (scale_a, scale_b):
        if scale.layout.dtype not in SCALE_DTYPES:
            allowed = " or ".join(map(str, SCALE_DTYPES))
            raise ShapeError(f"{scale.name} is {scale.layout.dtype}; it must be {allowed}")

    (*leading, k), n = a.layout.shape, b.layout.shape[1]
    k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    shapes = scale_a.layout.shape, scale_b.layout.shape
    by_row, by_block = ((*leading, 1), (1, n)), ((*leading, k_blocks), (k_blocks, n_blocks))
    blockwise = not all(
        scale.layout.size == 1 or scale.layout.shape == shape
        for scale, shape in zip((scale_a, scale_b), by_row, strict=True)
    )
    if blockwise and shapes != by_block:
        raise ShapeError(
            f"scale_a is {shapes[0]} and scale_b is {shapes[1]}; they must be scalars, "
            f"{by_row[0]} and {by_row[1]}, or {by_block[0]} and {by_block[1]}"
        )
    scale_a, scale_b = map(_broadcast, (scale_a, scale_b), by_block if blockwise else by_row)

    (c,) = out.results
    if bias:
        check_bias(bias, (n,))
    if c.layout.size == 0:
        return []
    # The kernels find a scale by its row alone, so the launcher walks any axis that is not more rows.
    (rows, row_scales, result), batches = leading_axes((a, scale_a, c), out, count=1)
    if any(size > MAX_EXTENT for size in (rows.rows, n, k)):
        raise UnsupportedError(f"m, n and k are {rows.rows}, {n} and {k}; the limit is {MAX_EXTENT}")
    for scale in (scale_a, scale_b):
        if scale.layout.dtype is not FLOAT32 and scale.layout.size > MAX_EXTENT:
            raise UnsupportedError(f"{scale.name} is {scale.layout}; so many scales must be float32")
    problem = ScaledMatmulProblem(
        a=rows,
        b=as_matrices(b).transposed,
        c=result,
        bias=bias and as_matrices(bias).transposed._replace(rows=rows.rows),
        batches=batches,
        activation=None,
        precision="strict",
        batch_invariant=config.batch_invariant,
        scale_a=row_scales,
        scale_b=as_matrices(scale_b).transposed,
        blockwise=blockwise,
    )
    return [problem]


def _broadcast(scale: Operand, shape: tuple[int, ...]) -> Operand:
    """It has that shape already, or one element."""
    if scale.layout.shape == shape:
        return scale
    return scale._replace(layout=scale.layout._replace(shape=shape, strides=(0,) * len(shape)))


SCALED_MATMUL = Op(scaled_matmul, _lower, _results)
