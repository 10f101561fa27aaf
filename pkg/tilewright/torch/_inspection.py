"""What patch asks of any module before it touches it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import torch
from torch import nn

from tilewright.torch._layers import forward_with_our_linear
from tilewright.torch._takeover import foreign_forward

# Attributes of linear layers, however they store their weights.
_MARKS_OF_LINEAR = ("in_features", "infeatures")


def why_not(
    module: nn.Module,
    weights: Iterable[torch.Tensor],
    dtypes: tuple[torch.dtype, ...] | None = None,
    may_be_wrapped: bool = False,
) -> str | None:
    forward = None if may_be_wrapped else foreign_forward(module)
    if forward and getattr(forward, "func", None) is not forward_with_our_linear:
        return "another library has wrapped its forward"
    for weight in weights:
        if type(weight) not in (nn.Parameter, torch.Tensor) or weight.layout != torch.strided:
            return f"a weight is a {type(weight).__name__} ({weight.layout}), not a plain tensor"
        if dtypes and weight.dtype not in dtypes:
            return f"a weight is {weight.dtype}, and the op takes {' or '.join(map(str, dtypes))}"
    return None


def matrices(module: nn.Module) -> list[str]:
    """Those in its state_dict that it might multiply by. Quantised layers keep theirs in buffers.

    A table of one row, such as a class token, is only ever added, and a mask or an index is only looked up.
    """
    if isinstance(module, nn.Embedding):
        return []
    return [
        name
        for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if name not in module._non_persistent_buffers_set
        and not nn.parameter.is_lazy(x)
        and sum(size > 1 for size in x.shape) > 1
        and x.dtype not in (torch.bool, torch.int64)
    ]


def looks_linear(module: nn.Module) -> bool:
    """An adapter has the marks too, but leaves its products to the layers inside it."""
    marked = any(hasattr(module, mark) for mark in _MARKS_OF_LINEAR)
    return marked and all(name == "_packed_params" for name, _ in module.named_children())


def names_in_forward(module: nn.Module) -> set[str]:
    """The globals and attributes that its code mentions, its variables, and the keywords that it passes."""
    is_script = isinstance(module, torch.jit.ScriptModule)
    code = None if is_script else getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None:
        return set()
    keywords = (name for names in code.co_consts if isinstance(names, tuple) for name in names)
    return {*code.co_names, *code.co_varnames, *(name for name in keywords if isinstance(name, str))}
