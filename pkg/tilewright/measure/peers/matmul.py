"""cuBLAS through torch, an autotuned Triton, and DeepGEMM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilewright.measure.peers import Allocated, Autotuned, Peer, decline_if
from tilewright.measure.peers._activations import ACTIVATIONS
from tilewright.ops.matmul.samples import MatmulRow


def cublas(row: MatmulRow, a: Any, b: Any, bias: Any, out: Any) -> Callable[[], Any]:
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

    decline_if(bias=row.bias, activation=row.activation, shared=row.shared != "none")
    decline_if(precision=row.dtype.size == 4 and row.precision == "strict")

    def peer(row: MatmulRow, a: Any, b: Any, bias: None, out: Any, *, tiling: Any) -> Callable[[], Any]:
        a, b = (x.mT if mark == "t" else x for x, mark in zip((a, b), row.layout, strict=True))
        return _triton_matmul.prepare(a, b, out, row.layout, row.dtype.size, tiling)

    for tiling in _triton_matmul.tilings_for(row.m):
        yield functools.partial(peer, tiling=tiling)


def deep_gemm(row: MatmulRow, a: Any, b: Any, bias: Any, out: Any) -> Callable[[], Any]:
    from deep_gemm import bf16_gemm_nt

    decline_if(dtype=a.dtype != torch.bfloat16, batch=row.batch > 1, bias=row.bias, activation=row.activation)
    # It reads either layout from the strides.
    return functools.partial(bf16_gemm_nt, a[0], b[0].T, out[0])


PEERS = {"cuBLAS": cublas, "Triton": Autotuned(tritons), "DeepGEMM": deep_gemm}
