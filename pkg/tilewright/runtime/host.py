"""A call on host arrays: they are copied to the GPU, and what the op writes is copied back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.core.call import Call, OpSpec
from tilewright.core.layout import Layout, inverse
from tilewright.runtime import placement
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.arrays.upload import as_numpy, layout_of, upload
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.launch_plan import require_disjoint, slots_of


def check_call(op: OpSpec, arrays: Mapping[str, Any], options: tuple[Any, ...]) -> tuple[Call, list[Layout]]:
    """The call as the GPU will see it, and its results' layouts on the host. It needs no GPU."""
    views = {name: None if array is None else _view(name, array) for name, array in arrays.items()}
    given = placement.call_on(op, views, options)
    call = given._replace(
        operands=tuple(layout and layout.without_gaps for layout in given.operands), out=None
    )
    lowering = call._replace(out=given.out and Layout.dense(given.out.dtype, given.out.shape)).lower()
    # Copies would hide an overlap, but a call that works on the host should work on the device.
    require_disjoint(
        slots_of(given, lowering), [0 if view is None else view._address for view in views.values()]
    )
    # A copy of an expanded array has other strides, from which the op might choose another order of axes.
    results = [Layout.dense(*result) for result in op.results(given.named, given.options)]
    return call, results or lowering.results


def _view(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):  # quantised weights, which are on the GPU already
        return array
    host = as_numpy(name, array)
    read_only = not host.flags.writeable or isinstance(array, np.generic)
    return Tensor._over(host.ctypes.data, layout_of(host), -1, host, read_only)


def run(
    op: OpSpec, arrays: Mapping[str, Any], options: tuple[Any, ...], on_device: Callable[..., Any]
) -> Any:
    _, layouts = check_call(op, arrays, options)
    operands = [arrays[name] for name in op.operands]
    device = get_device(0)
    copies = [
        x if x is None or isinstance(x, Tensor) else upload(as_numpy("an operand", x), device, pooled=True)
        for x in operands
    ]
    returned = on_device(tuple(copies))
    made = [returned] if len(layouts) == 1 else returned or []
    results = [_like(operands, tensor, layout) for tensor, layout in zip(made, layouts, strict=True)]
    placement.announce_writes(op, tuple(operands), arrays.get("out"))
    written = zip(op.operands, copies, strict=True)
    _copy_back(
        [
            (as_numpy(name, arrays[name]), x.numpy())
            for name, x in written
            if x is not None and name in op.mutates
        ]
    )
    if "out" in arrays:
        as_numpy("out", arrays["out"])[...] = as_numpy("out", results[0])
        results[0] = arrays["out"]
    return results[0] if len(results) == 1 else tuple(results) or None


def _copy_back(pairs: list[tuple[Any, Any]]) -> None:
    """Only what has changed, since two caches may overlap, and each copy lacks the other's new values."""
    changes = [old.view(f"u{old.itemsize}") != new.view(f"u{new.itemsize}") for old, new in pairs]
    for (old, new), changed in zip(pairs, changes, strict=True):
        np.copyto(old, new, where=changed)


def _like(operands: Iterable[Any], tensor: Tensor, layout: Layout) -> Any:
    """A copy with that layout on the host: a torch tensor or a JAX array if any operand is one."""
    result = tensor.transpose(layout.memory_order).numpy().transpose(inverse(layout.memory_order))
    if any(map(foreign.is_torch, operands)):
        torch = sys.modules["torch"]
        made = torch.empty_strided(
            layout.shape, layout.strides, dtype=getattr(torch, tensor.dtype), device="cpu"
        )
        as_numpy("the result", made)[...] = result
        return made
    for operand in operands:
        if foreign.is_instance(operand, "jax", "Array"):
            return sys.modules["jax"].device_put(result, operand.sharding)
    return result
