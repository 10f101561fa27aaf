"""cuBLAS through torch, torch.compile for a fused layer, an autotuned Triton, and DeepGEMM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilewright.measure.peers import Allocated, Autotuned, Peer, _int4, decline_if
from tilewright.measure.peers._activations import ACTIVATIONS
from tilewright.measure.peers._compiled import compiled
from tilewright.ops.matmul.samples import MatmulRow


def cublas(row: MatmulRow, a: Any, b: Any, bias: Any, residual: Any, out: Any) -> Callable[[], Any]:
    """A residual takes one more kernel, as in `x + linear(y)`."""
    activated = _activated(row, a, b, bias, out)
    if not row.residual:
        return activated

    def call() -> None:
        first = activated()
        torch.add(first.result if isinstance(first, Allocated) else out, residual, out=out)

    return call


def cublas_with_beta(row: MatmulRow, a: Any, b: Any, bias: Any, residual: Any, out: Any) -> Callable[[], Any]:
    """cuBLAS can add one matrix itself, if nothing comes between. torch first copies that to `out`."""
    if not row.residual:
        raise NotImplementedError("it is for rows that have a residual")
    decline_if(bias=row.bias, activation=row.activation, out_dtype=out.dtype != a.dtype)
    torch.backends.cuda.matmul.allow_tf32 = row.precision == "tf32"
    if row.batch == 1:
        return functools.partial(torch.addmm, residual[0], a[0], b[0], out=out[0])
    return functools.partial(torch.baddbmm, residual, a, b, out=out)


def _layer(activation: str | None, a: Any, b: Any, bias: Any, residual: Any) -> Any:
    sums = a @ b if bias is None else a @ b + bias
    return ACTIVATIONS[activation](sums) if residual is None else ACTIVATIONS[activation](sums) + residual


def inductor(row: MatmulRow, a: Any, b: Any, bias: Any, residual: Any, out: Any) -> Callable[[], Any]:
    if not (row.activation or row.residual):
        raise NotImplementedError("it is for rows that have an activation or a residual")
    decline_if(out_dtype=out.dtype != a.dtype)
    torch.backends.cuda.matmul.allow_tf32 = row.precision == "tf32"
    layer, (a, b) = compiled(_layer, row), (x[0] if row.batch == 1 else x for x in (a, b))
    return lambda: Allocated(layer(a, b, bias, residual).view(out.shape))


def _activated(row: MatmulRow, a: Any, b: Any, bias: Any, out: Any) -> Callable[[], Any]:
    torch.backends.cuda.matmul.allow_tf32 = row.precision == "tf32"
    multiply, add_to_product = (torch.mm, torch.addmm) if row.batch == 1 else (torch.bmm, torch.baddbmm)
    a, b, target = (x[0] if row.batch == 1 else x for x in (a, b, out))
    if out.dtype != a.dtype:
        decline_if(out_dtype=row.bias or out.dtype != torch.float32)
        product = functools.partial(multiply, a, b, out_dtype=out.dtype)
    elif row.bias and row.batch == 1 and row.activation in ("relu", "gelu_tanh"):
        # cuBLASLt has these two in its epilogue.
        use_gelu = row.activation == "gelu_tanh"
        return functools.partial(torch._addmm_activation, bias, a, b, use_gelu=use_gelu, out=target)
    else:
        product = (
            functools.partial(add_to_product, bias, a, b) if row.bias else functools.partial(multiply, a, b)
        )
        if row.activation is None:
            return functools.partial(product, out=target)
    return lambda: Allocated(ACTIVATIONS[row.activation](product()).view(out.shape))


def tritons(row: MatmulRow) -> Iterator[Peer]:
    from tilewright.measure.peers import _triton_matmul

    decline_if(bias=row.bias, activation=row.activation, residual=row.residual, shared=row.shared != "none")
    decline_if(precision=row.dtype.size == 4 and row.precision == "strict")

    def peer(
        row: MatmulRow, a: Any, b: Any, bias: None, residual: None, out: Any, *, tiling: Any
    ) -> Callable[[], Any]:
        a, b = (x.mT if mark == "t" else x for x, mark in zip((a, b), row.layout, strict=True))
        return _triton_matmul.prepare(a, b, out, row.layout, row.dtype.size, tiling)

    for tiling in _triton_matmul.tilings_for(row.m):
        yield functools.partial(peer, tiling=tiling)


def deep_gemm(row: MatmulRow, a: Any, b: Any, bias: Any, residual: Any, out: Any) -> Callable[[], Any]:
    from deep_gemm import bf16_gemm_nt

    decline_if(dtype=a.dtype != torch.bfloat16, batch=row.batch > 1)
    decline_if(bias=row.bias, activation=row.activation, residual=row.residual)
    # It reads either layout from the strides.
    return functools.partial(bf16_gemm_nt, a[0], b[0].T, out[0])


def int4(row: MatmulRow, x: Any, weight: Any, bias: Any, residual: Any, out: Any) -> Callable[[], Any]:
    decline_if(
        bias=row.bias, activation=row.activation, residual=row.residual, out_dtype=out.dtype != x.dtype
    )
    product = _int4.product(x, weight)
    return lambda: Allocated(product().view(out.shape))


QUANTIZED_PEERS = {"torch int4": int4}
PEERS = {
    "cuBLAS": cublas,
    "cuBLAS with beta": cublas_with_beta,
    "torch.compile": inductor,
    "Triton": Autotuned(tritons),
    "DeepGEMM": deep_gemm,
}
