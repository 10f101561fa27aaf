"""A layer as torch.compile runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.lru_cache(maxsize=1)
def compiled_once(layer: Callable[..., Any], row: Any) -> Callable[..., Any]:
    """Compiled once for all the sets of arrays that a row's calls take in turn.

    Only with max-autotune may Inductor fuse an epilogue into a matmul of its own.
    """
    # After eight shapes of one function, Dynamo would give up on it.
    torch.compiler.reset()
    whole: Callable[..., Any]
    whole = torch.compile(layer, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs")
    return whole


def compiled(layer: Callable[..., Any], row: Any) -> Callable[..., Any]:
    """Of `layer(activation, *arrays)`."""
    return functools.partial(compiled_once(layer, row), row.activation)
