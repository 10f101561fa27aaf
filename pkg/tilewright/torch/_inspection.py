"""What patch asks of any module before it touches it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import torch
from torch import nn

from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.map_rules import MAX_ELEMENT_STRIDE, most_offset
from tilewright.ops.grouped_matmul.problem import VECTOR
from tilewright.runtime.slow_paths import LEAST_BYTES
from tilewright.torch._layers import HALVES
from tilewright.torch._takeover import foreign_forward

# Attributes of linear layers, however they store their weights.
_MARKS_OF_LINEAR = ("in_features", "infeatures")


def why_not(
    module: nn.Module,
    weights: Iterable[torch.Tensor],
    dtypes: tuple[torch.dtype, ...] | None = None,
    may_be_wrapped: bool = False,
) -> str | None:
    if foreign_forward(module) and not may_be_wrapped:
        return "another library has wrapped its forward"
    for weight in weights:
        if type(weight) not in (nn.Parameter, torch.Tensor) or weight.layout != torch.strided:
            return f"a weight is a {type(weight).__name__} ({weight.layout}), not a plain tensor"
        if dtypes and weight.dtype not in dtypes:
            return f"a weight is {weight.dtype}, and the op takes {' or '.join(map(str, dtypes))}"
    return None


def why_ragged(what: str, *sizes: int) -> str | None:
    if ragged := next((size for size in sizes if size % VECTOR), None):
        return f"it has {what} of {ragged}, and our fast kernels need multiples of {VECTOR}"
    return None


def why_slow_product(module: nn.Module) -> str | None:
    """Each call would copy the weight into aligned rows. That costs little if it is small."""
    weight = module.weight
    if weight.nbytes < LEAST_BYTES or weight.shape[-1] * weight.element_size() % WIDEST_ALIGNMENT == 0:
        return None
    return why_ragged("rows", weight.shape[-1])


def why_not_convolution(module: nn.Conv2d) -> str | None:
    if module.groups != 1:
        return f"it has {module.groups} groups, and conv2d takes none"
    if module.padding_mode != "zeros":
        return f"its padding_mode is {module.padding_mode}, and conv2d pads with zeros"
    if not all(_tma_reaches(module, axis) for axis in (0, 1)):
        return "its stride, padding or dilation is past the reach of TMA, which our fast kernels need"
    return why_not(module, [module.weight], HALVES)


def _tma_reaches(module: nn.Conv2d, axis: int) -> bool:
    taps, stride, dilation = (x[axis] for x in (module.kernel_size, module.stride, module.dilation))
    reach, corner = (taps - 1) * dilation, most_offset(4) // 2 + 1
    padding = {"valid": 0, "same": reach // 2}.get(module.padding, module.padding[axis])
    # conv2d merges the taps of a stem, such as a ViT's patch embedding, which then needs no stride.
    is_stem = module.in_channels < VECTOR and dilation == 1 and stride <= taps
    return bool((stride <= MAX_ELEMENT_STRIDE or is_stem) and max(padding, reach - padding) <= corner)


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
