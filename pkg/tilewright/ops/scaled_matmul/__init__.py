"""tw.scaled_matmul."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from tilewright.config import Config
from tilewright.core.arguments import Address
from tilewright.core.hints import AnyArray, ArrayLike, DTypeLike, StreamLike
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Matrices, broadcast_strides
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32, as_dtype
from tilewright.errors import ShapeError
from tilewright.gemm.fp8 import SCALE_BLOCK, ScaledMatmulProblem
from tilewright.gemm.problem import MatmulProblem, check_operands, lower_product, product_results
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

    The scales are float32 arrays, never Python numbers. Scales for a whole tensor can be mixed with scales
    for rows or columns; if one operand has scales for blocks, both must. The fast kernels need K contiguous
    in both operands, so pass `weight.T` of a weight that is stored as `[N, K]`. Others are copied first.

    Args:
        a: `[M, K]`, in float8_e4m3fn.
        b: `[K, N]`, in float8_e4m3fn.
        scale_a: One element, `[M, 1]` for rows, or `[M, ceil(K/128)]` for blocks.
        scale_b: One element, `[1, N]` for columns, or `[ceil(K/128), ceil(N/128)]` for blocks.
        bias: `[N]`, in float16, bfloat16 or float32.
        out_dtype: float16, bfloat16 or float32.
        out: An array of the result's shape and dtype to write to. It must overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[M, N]`, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The shapes do not match, or a scale is not float32.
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
    for operand in (a, b):
        if len(operand.layout.shape) != 2:
            raise ShapeError(f"{operand.name} is {operand.layout.shape}; it must have two axes")
    check_operands(a, b, (FLOAT8_E4M3,))
    for scale in (scale_a, scale_b):
        if scale.layout.dtype is not FLOAT32:
            raise ShapeError(f"{scale.name} is {scale.layout.dtype}; it must be float32")

    (m, k), n = a.layout.shape, b.layout.shape[1]
    k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    shapes = scale_a.layout.shape, scale_b.layout.shape
    if (scale_a.layout.size == 1 or shapes[0] == (m, 1)) and (
        scale_b.layout.size == 1 or shapes[1] == (1, n)
    ):
        blockwise, extents = False, ((m, 1), (1, n))
    elif shapes == ((m, k_blocks), (k_blocks, n_blocks)):
        blockwise, extents = True, ((m, k_blocks), (k_blocks, n_blocks))
    else:
        raise ShapeError(
            f"scale_a is {shapes[0]} and scale_b is {shapes[1]}; they must be scalars, "
            f"{(m, 1)} and {(1, n)}, or {(m, k_blocks)} and {(k_blocks, n_blocks)}"
        )

    return [
        ScaledMatmulProblem(
            **{field.name: getattr(plain, field.name) for field in fields(MatmulProblem)},
            scale_a=_scales(scale_a, *extents[0]),
            scale_b=_scales(scale_b, *extents[1]).transposed,
            blockwise=blockwise,
        )
        for plain in lower_product(a, b, bias, out, None, "strict", config.batch_invariant)
    ]


def _scales(scale: Operand, rows: int, cols: int) -> Matrices:
    layout = scale.layout
    row_stride, col_stride = broadcast_strides(layout.shape[-2:], layout.strides[-2:], 2)
    return Matrices(
        scale.name, Address(scale.slot), layout.alignment, FLOAT32, rows, cols, row_stride, col_stride
    )


SCALED_MATMUL = Op(scaled_matmul, _lower, _results)
