"""cuBLAS and then the activation, in the ways that torch programs and servers have.

Each takes both weights as one matrix, which saves a launch. Joining them is not timed.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from tilewright.measure.peers import Allocated, _int4, decline_if
from tilewright.measure.peers._activations import ACTIVATIONS
from tilewright.measure.peers._compiled import compiled
from tilewright.ops.gated_linear.samples import GatedLinearRow


def _gated(activation: str, sums: Any) -> Any:
    gates, ups = sums.chunk(2, -1)
    return ACTIVATIONS[None if activation == "none" else activation](gates) * ups


def _layer(activation: str, x: Any, gate_up: Any) -> Any:
    return _gated(activation, torch.nn.functional.linear(x, gate_up))


def _joined(gate: Any, up: Any) -> Any:
    torch.backends.cuda.matmul.allow_tf32 = False
    return torch.cat([gate, up])


def cublas(row: GatedLinearRow, x: Any, gate: Any, up: Any, out: Any) -> Callable[[], Any]:
    gate_up = _joined(gate, up)
    return lambda: Allocated(_layer(row.activation, x, gate_up))


def inductor(row: GatedLinearRow, x: Any, gate: Any, up: Any, out: Any) -> Callable[[], Any]:
    layer, gate_up = compiled(_layer, row), _joined(gate, up)
    return lambda: Allocated(layer(x, gate_up))


def flashinfer(row: GatedLinearRow, x: Any, gate: Any, up: Any, out: Any) -> Callable[[], Any]:
    """One kernel for the activation and the product, as SGLang and vLLM have."""
    decline_if(activation=row.activation in ("relu", "none"), dtype=row.dtype.size != 2, n=row.n % 8)
    and_mul, gate_up = (
        getattr(importlib.import_module("flashinfer"), f"{row.activation}_and_mul"),
        _joined(gate, up),
    )
    return lambda: and_mul(torch.nn.functional.linear(x, gate_up), out=out, enable_pdl=False)


def int4(row: GatedLinearRow, x: Any, gate: Any, up: Any, out: Any) -> Callable[[], Any]:
    product = _int4.product(x, gate, up)
    return lambda: Allocated(_gated(row.activation, product()).view(out.shape))


QUANTIZED_PEERS = {"torch int4": int4}
PEERS = {"cuBLAS": cublas, "torch.compile": inductor, "cuBLAS + FlashInfer": flashinfer}
