"""Gives the two projections of a gated MLP, such as Llama's, and their gate to one gated_linear."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from tilewright.torch._layers import TilewrightLinear, config_of, takes
from tilewright.torch._ops import gated_linear
from tilewright.torch._recognition import GatedMlp, recognise

Parts = tuple[tuple[str, type], ...]  # the modules that a fused forward does not call, and their classes


def fuse(module: nn.Module, activations: Mapping[type, str]) -> GatedMlp | None:
    """Its linear layers must have been patched already. It changes nothing if it gives None."""
    mlp = None if "forward" in vars(module) else recognise(module, activations)
    if mlp is None:
        return None
    parts: Parts = tuple({mlp.gate: TilewrightLinear, mlp.up: TilewrightLinear}.items())
    if mlp.activation_module:
        parts += ((mlp.activation_module, type(getattr(module, mlp.activation_module))),)
    if not _may_skip(module, parts):
        return None
    # The model's own product would broadcast.
    gate, up = (getattr(module, name).weight.shape for name in (mlp.gate, mlp.up))
    if gate != up or (mlp.gate == mlp.up and gate[0] % 2):
        return None
    kind: type = type(module)
    module.__class__, module._tilewright_fusion = _fused_class(kind), (mlp, parts)
    return mlp


def unfuse(module: nn.Module) -> None:
    if "_unfused" in vars(type(module)):
        module.__class__ = module._unfused
        del module._tilewright_fusion


def _forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
    mlp, parts = module._tilewright_fusion
    if len(arguments) == 1 and not keywords and _may_skip(module, parts):
        operands = x, gate, up = (
            arguments[0],
            getattr(module, mlp.gate).weight,
            getattr(module, mlp.up).weight,
        )
        # A backward pass would have to compute again the products that the model's own forward saves.
        if takes(*operands) and not (torch.is_grad_enabled() and any(map(_requires_grad, operands))):
            if mlp.gate_half is not None:
                halves = gate.chunk(2)
                gate, up = halves[mlp.gate_half], halves[1 - mlp.gate_half]
            x = gated_linear(x, gate, up, activation=mlp.activation, config=config_of(module))
            for name in mlp.tail:
                x = getattr(module, name)(x)
            return x
    return module._unfused.forward(module, *arguments, **keywords)


def _requires_grad(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _may_skip(module: nn.Module, parts: Parts) -> bool:
    """Asked at each call, since adapters, hooks and offloading are often added after `patch`."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return False
    for name, kind in parts:
        part = module._modules[name]
        is_watched = part._forward_hooks or part._forward_pre_hooks or "forward" in part.__dict__
        has_bias = kind is TilewrightLinear and getattr(part, "bias", None) is not None
        if is_watched or has_bias or type(part) is not kind:
            return False
    return True


@functools.cache
def _fused_class(kind: type) -> type:
    """A subclass, since DataParallel's replicas would share a forward that was bound to the instance.

    It keeps the name, by which transformers and accelerate know layers.
    """
    return type(kind.__name__, (kind,), {"_unfused": kind, "forward": _forward, "__reduce_ex__": _reduce})


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """pickle could not find the subclass by that name."""
    return _blank, (module._unfused,), *module._unfused.__reduce_ex__(module, protocol)[2:]


def _blank(kind: type) -> Any:
    return object.__new__(_fused_class(kind))
