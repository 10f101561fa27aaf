"""cuBLAS through torch, and Triton with a tile for large problems and one for small."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewright.ops.matmul.samples import MatmulRow


def cublas(row: MatmulRow, a: Any, b: Any, bias: None, out: Any) -> Callable[[], Any]:
    torch.backends.cuda.matmul.allow_tf32 = row.precision == "tf32"
    if row.batch == 1:
        return functools.partial(torch.mm, a[0], b[0], out=out[0])
    return functools.partial(torch.bmm, a, b, out=out)


def triton(row: MatmulRow, a: Any, b: Any, bias: None, out: Any, *, wide: bool) -> Callable[[], Any]:
    from tilewright.measure.peers._triton_matmul import prepare

    a, b = (x.mT if mark == "t" else x for x, mark in zip((a, b), row.layout, strict=True))
    return prepare(a, b, out, layout=row.layout, size=a.element_size(), precision=row.precision, wide=wide)


PEERS = {
    "cuBLAS": cublas,
    "Triton wide": functools.partial(triton, wide=True),
    "Triton narrow": functools.partial(triton, wide=False),
}
