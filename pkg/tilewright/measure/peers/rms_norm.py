"""torch's own kernel, and the one that torch.compile makes of a model's code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.measure.peers import Allocated, decline_if
from tilewright.measure.peers._compiled import compiled_once
from tilewright.ops.rms_norm.samples import NormRow

EPS = 1e-6


def _norm(x: Any, weight: Any) -> Any:
    wide = x.float()
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)
    return (wide if weight is None else wide * weight).to(x.dtype)


def inductor(row: NormRow, x: Any, weight: Any, out: Any) -> Callable[[], Any]:
    norm = compiled_once(_norm, row)
    return lambda: Allocated(norm(x, weight))


def eager(row: NormRow, x: Any, weight: Any, out: Any) -> Callable[[], Any]:
    decline_if(weight_dtype=weight is not None and weight.dtype != x.dtype)
    return lambda: Allocated(torch.nn.functional.rms_norm(x, [row.n], weight, EPS))


PEERS = {"torch.compile": inductor, "torch.rms_norm": eager}
