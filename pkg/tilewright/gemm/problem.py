"""A matmul as the GEMM kernels take it, and how the operands of a call become such problems."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import get_args

from tilewright.config import Config
from tilewright.core import matrices
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.hints import Activation, DTypeLike
from tilewright.core.kernel import Workspace
from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Axis, Matrices
from tilewright.core.nominal import with_nominal_rows
from tilewright.core.quantized import Quantized
from tilewright.core.tile import round_up
from tilewright.dtypes import FLOAT16, FLOAT32, FLOAT_DTYPES, HALF_DTYPES, DType, as_dtype
from tilewright.errors import ShapeError, UnsupportedError

ACTIVATIONS = (None, *get_args(Activation))


@dataclass(frozen=True)
class MatmulProblem:
    """c = activation(a @ b.T + bias) + residual per batch: a is [m, k], b is [n, k], the others [m, n]."""

    a: Matrices
    b: Matrices
    c: Matrices
    bias: Matrices | None
    batches: tuple[int, int]  # inner, outer
    activation: str | None
    precision: str  # "strict"; "tf32" for float32 operands; "fp16" for float16 accumulators
    # The order in which a row is summed must depend neither on m nor on the batches.
    batch_invariant: bool = field(default=False, kw_only=True)
    residual: Matrices | None = field(default=None, kw_only=True)  # it may be c itself
    multiplies: bool = field(default=False, kw_only=True)  # the residual is a factor, and no term

    @property
    def op(self) -> str:
        return "matmul"

    @property
    def quantized(self) -> bool:
        return type(self.b.dtype) is Quantized

    @property
    def can_decode(self) -> bool:
        """Whether the kernel that decodes quantised weights takes it, if need be with a copy of x."""
        return self.precision == "strict"

    def nominal(self, tile_m: int) -> MatmulProblem:
        return with_nominal_rows(self, tile_m, fixed="b")

    @functools.cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """batch, m, n and k."""
        return self.batches[0] * self.batches[1], self.a.rows, self.b.rows, self.a.cols

    @property
    def flops(self) -> int:
        batch, m, n, k = self.sizes
        return 2 * batch * m * n * k

    @functools.cached_property
    def operand_bytes(self) -> tuple[int, ...]:
        """Of a, of b, and of c with its residual."""
        a, b, c = (operand.nbytes(self.batches) for operand in (self.a, self.b, self.c))
        return a, b, c + (self.residual.nbytes(self.batches) if self.residual else 0)

    @property
    def nbytes(self) -> int:
        return sum(self.operand_bytes)

    @property
    def key(self) -> str:
        batch, m, n, k = self.sizes
        fused = "+bias" * (self.bias is not None) + (f"+{self.activation}" if self.activation else "")
        fused += ("+factor" if self.multiplies else "+residual") * (self.residual is not None)
        fused += "+invariant" * self.batch_invariant
        return (
            f"{self.op}{fused} {self.a.dtype}>{self.c.dtype} {self.precision} {batch}x{m}x{n}x{k} "
            f"a={self.a.layout_key} b={self.b.transposed.layout_key} c={self.c.layout_key}"
        )


def float32_like(c: Matrices, batches: tuple[int, int], workspace: Workspace) -> Matrices:
    """Room for unrounded results, in rows of whole vectors."""
    (inner, outer), pitch = batches, round_up(c.cols, WIDEST_ALIGNMENT // FLOAT32.size)
    matrix = c.rows * pitch
    address = workspace.reserve(outer * inner * matrix * FLOAT32.size)
    strides = matrix * (inner > 1), inner * matrix * (outer > 1)
    return Matrices("workspace", address, WIDEST_ALIGNMENT, FLOAT32, c.rows, c.cols, pitch, 1, strides)


def transposed(weight: Operand) -> Operand:
    return weight._replace(layout=weight.layout.permuted((1, 0)))


def product_results(a: Operand, b: Operand, out_dtype: DTypeLike) -> list[Result]:
    a_shape, b_shape = a.layout.shape, b.layout.shape
    batches = matrices.broadcast_shape(a_shape[:-2], b_shape[:-2], f"the batch axes of {a.name} and {b.name}")
    # A vector has no m or n axis, and neither then does the result.
    shape = (*batches, *a_shape[-2:-1], *b_shape[1:][-1:])
    dtype = a.layout.dtype if out_dtype is None else as_dtype(out_dtype)
    if out_dtype is not None and dtype not in FLOAT_DTYPES:
        raise UnsupportedError(f"out_dtype is {dtype}; it must be float16, bfloat16 or float32")
    return [Result(dtype, shape)]


def lower_product(
    a: Operand,
    b: Operand,
    bias: Operand | None,
    out: Output,
    activation: str | None,
    precision: str,
    batch_invariant: bool,
    residual: Operand | None = None,
) -> list[MatmulProblem]:
    """For operands that check_operands has passed."""
    (c,) = out.results
    if bias:
        check_bias(bias, b.layout.shape[1:][-1:])
    if residual:
        check_residual(residual, c)
    if c.layout.size == 0:
        return []

    batch_axes, m, n, k = _axes(a, b, bias, residual or c, c)
    # A batch axis along which b repeats is just more rows.
    remaining = []
    for axis in matrices.merge_axes(batch_axes):
        if axis.strides[1] == 0 and (taller := matrices.try_merging(axis, m)) and taller.size <= MAX_EXTENT:
            m = taller
        else:
            remaining.append(axis)
    if any(axis.size > MAX_EXTENT for axis in (m, n, k)):
        raise UnsupportedError(f"m, n and k are {m.size}, {n.size} and {k.size}; the limit is {MAX_EXTENT}")

    (inner, outer), (a, b, bias, residual, c) = matrices.kernel_batches(
        remaining, (a, b, bias, residual, c), out
    )
    return [
        MatmulProblem(
            a=matrices.matrices_of(a, 0, 0, (m, k, inner, outer)),
            b=matrices.matrices_of(b, 1, 0, (n, k, inner, outer)),
            bias=bias and matrices.matrices_of(bias, 2, 0, (m, n, inner, outer)),
            residual=residual and matrices.matrices_of(residual, 3, 0, (m, n, inner, outer)),
            c=matrices.matrices_of(c, 4, 0, (m, n, inner, outer)),
            batches=(inner.size, outer.size),
            activation=activation,
            precision=precision,
            batch_invariant=batch_invariant,
        )
    ]


def _axes(
    a: Operand, b: Operand, bias: Operand | None, residual: Operand, c: Operand
) -> tuple[list[Axis], Axis, Axis, Axis]:
    """The batch axes, m, n and k, each with the strides of these arrays."""
    has_m, has_n = len(a.layout.shape) > 1, len(b.layout.shape) > 1
    batch_ndim = len(c.layout.shape) - has_m - has_n
    a_batch, b_batch = (
        matrices.broadcast_strides(x.layout.shape[:-2], x.layout.strides[:-2], batch_ndim) for x in (a, b)
    )

    def of_result(axis: int, *strides: int) -> Axis:
        return Axis(c.layout.shape[axis], (*strides, residual.layout.strides[axis], c.layout.strides[axis]))

    m = n = Axis(1, (0,) * 5)
    if has_m:
        m = of_result(batch_ndim, a.layout.strides[-2], 0, 0)
    if has_n:
        n = of_result(-1, 0, b.layout.strides[-1], bias.layout.strides[0] if bias else 0)
    k = Axis(a.layout.shape[-1], (a.layout.strides[-1], b.layout.strides[-2 if has_n else -1], 0, 0, 0))
    return [of_result(i, a_batch[i], b_batch[i], 0) for i in range(batch_ndim)], m, n, k


def check_operands(a: Operand, b: Operand, dtypes: tuple[DType, ...]) -> None:
    for operand in (a, b):
        if not operand.layout.shape:
            raise ShapeError(f"{operand.name} is a scalar; it needs at least one axis")
    k_of_a, k_of_b = a.layout.shape[-1], b.layout.shape[-2:][0]
    if k_of_a != k_of_b:
        raise ShapeError(
            f"{a.name} is {a.layout.shape} and {b.name} is {b.layout.shape}; "
            f"their inner sizes, {k_of_a} and {k_of_b}, must be equal"
        )
    if isinstance(b.layout.dtype, Quantized):
        if a.layout.dtype not in HALF_DTYPES:
            raise UnsupportedError(
                f"{a.name} is {a.layout.dtype}; with quantised weights it must be float16 or bfloat16"
            )
    elif a.layout.dtype is not b.layout.dtype:
        raise ShapeError(
            f"{a.name} is {a.layout.dtype} and {b.name} is {b.layout.dtype}; convert one to match"
        )
    if a.layout.dtype not in dtypes:
        raise UnsupportedError(f"{a.name} is {a.layout.dtype}; it must be {' or '.join(map(str, dtypes))}")


def check_weight(x: Operand, weight: Operand) -> None:
    if len(weight.layout.shape) != 2 or weight.layout.shape[1:] != x.layout.shape[-1:]:
        raise ShapeError(
            f"x is {x.layout.shape} and {weight.name} is {weight.layout.shape}; "
            "they must be [..., K] and [N, K]"
        )


def precision_for(a: Operand, asked: str, config: Config) -> str:
    """The problem's. What the caller asks for concerns only float32."""
    if not config.fp16_accumulate:
        return asked if a.layout.dtype is FLOAT32 else "strict"
    if a.layout.dtype is not FLOAT16:
        raise UnsupportedError(f"{a.name} is {a.layout.dtype}; fp16_accumulate=True needs float16")
    return "fp16"


def check_bias(bias: Operand, n_shape: tuple[int, ...]) -> None:
    if bias.layout.shape != (n_shape or (1,)):
        raise ShapeError(f"bias is {bias.layout.shape}; it must be {n_shape or (1,)}, one for each column")
    if bias.layout.dtype not in FLOAT_DTYPES:
        raise UnsupportedError(f"bias is {bias.layout.dtype}; it must be float16, bfloat16 or float32")


def check_residual(residual: Operand, result: Operand) -> None:
    if residual.layout.shape != result.layout.shape:
        raise ShapeError(
            f"residual is {residual.layout.shape}; it must be {result.layout.shape}, as the result is"
        )
    if residual.layout.dtype not in FLOAT_DTYPES:
        raise UnsupportedError(
            f"residual is {residual.layout.dtype}; it must be float16, bfloat16 or float32"
        )
