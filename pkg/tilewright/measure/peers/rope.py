"""What torch.compile makes of the norms, the rotation and the cache write."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewright.core.kv_cache import LARGEST_E4M3
from tilewright.measure.peers._compiled import compiled_once
from tilewright.ops.rope import ROPE
from tilewright.ops.rope.samples import RopeRow


def _rotate(x: Any, norm: Any, cos_sin: Any, interleaved: bool) -> None:
    wide, rotary = x.float(), cos_sin.shape[-1]
    if norm is not None:
        wide = torch.nn.functional.rms_norm(wide, norm.shape, norm.float(), 1e-6)
    (cos, sin), axis = cos_sin[:, None].float().chunk(2, -1), -1 if interleaved else -2
    a, b = wide[..., :rotary].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    x.copy_(torch.cat([turned, wide[..., rotary:]], -1))


def _write(new: Any, cache: Any, slots: Any, scale: Any) -> None:
    if scale is not None:
        new = new.float() / scale[:, None]
    if cache.dtype.itemsize == 1:
        new = new.clamp(-LARGEST_E4M3, LARGEST_E4M3)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = new.to(cache.dtype)


def _layer(interleaved: bool, arrays: dict[str, Any]) -> None:
    cos_sin = arrays["cos_sin"][arrays["positions"]]
    for name in "qk":
        _rotate(arrays[name], arrays[f"{name}_norm"], cos_sin, interleaved)
    if arrays["slots"] is not None:
        for name in "kv":
            _write(arrays[name], arrays[f"{name}_cache"], arrays["slots"], arrays[f"{name}_scale"])


def inductor(row: RopeRow, *operands_and_out: Any) -> Callable[[], Any]:
    arrays = ROPE.arrays(operands_and_out[:-1], None)
    return functools.partial(compiled_once(_layer, row), row.interleaved, arrays)


PEERS = {"torch.compile": inductor}
