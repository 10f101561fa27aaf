"""What patch asks of any module before it touches it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import torch
from torch import nn

from tilewright.torch._layers import forward_with_our_linear

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def why_not(
    module: nn.Module, weights: Iterable[torch.Tensor], dtypes: tuple[torch.dtype, ...]
) -> str | None:
    forward = vars(module).get("forward")
    if forward and getattr(forward, "func", None) is not forward_with_our_linear:
        return "another library has wrapped its forward"
    for weight in weights:
        if type(weight) not in (nn.Parameter, torch.Tensor) or weight.layout != torch.strided:
            return f"a weight is a {type(weight).__name__} ({weight.layout}), not a plain tensor"
        if weight.dtype not in dtypes:
            return f"a weight is {weight.dtype}, and the op takes {' or '.join(map(str, dtypes))}"
    return None


def names_in_forward(module: nn.Module) -> set[str]:
    """The globals and attributes that its code mentions, its variables, and the keywords that it passes."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None:
        return set()
    keywords = (name for names in code.co_consts if isinstance(names, tuple) for name in names)
    return {*code.co_names, *code.co_varnames, *(name for name in keywords if isinstance(name, str))}
