"""torch's kernel for int4 weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.core.quantized import PackedWeight
from tilewright.gemm.quantized import on_host
from tilewright.measure.peers import decline_if

# Of 16 along K, that a thread loads at once.
INNER_K_TILES = 8


def product(x: Any, *weights: PackedWeight) -> Callable[[], Any]:
    """Of `x` and the weights' rows, joined. Its values are `(code - 8) * scale + offset`."""
    dtype = weights[0]._dtype
    decline_if(
        weights=dtype.format != "int4", dtype=x.dtype != torch.bfloat16, group_size=dtype.group_size < 32
    )
    decline_if(n=dtype.shape[0] % 8, k=dtype.shape[1] % (16 * INNER_K_TILES))
    parts = [on_host.unpacked(dtype, weight._data[0], torch) for weight in weights]
    codes = torch.cat([part.codes for part in parts])
    scales = torch.cat([part.scales for part in parts]).view(getattr(torch, dtype.scale_dtype.name))
    zeros = 8 if parts[0].zeros is None else torch.cat([part.zeros for part in parts]).int()
    pairs = torch.stack([scales.T, ((8 - zeros) * scales).T], 2).to(x.dtype).contiguous()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], INNER_K_TILES)
    rows = x.flatten(0, -2)
    return lambda: torch._weight_int4pack_mm(rows, packed, dtype.group_size, pairs)
