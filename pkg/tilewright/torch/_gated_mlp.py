"""Gives the two projections of a gated MLP, such as Llama's, and their gate to one gated_linear."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from tilewright.torch._layers import TilewrightLinear, config_of, needs_gradient, takes, takes_halves
from tilewright.torch._ops import gated_linear
from tilewright.torch._quantized.layers import QuantizedLinear
from tilewright.torch._recognition.gated_mlp import GatedMlp, recognise
from tilewright.torch._takeover import Mixin, foreign_forward, has_hub_kernel, own_class, take_over

Parts = tuple[tuple[str, type], ...]  # the modules that a fused forward does not call, and their classes


def fuse(module: nn.Module, activations: Mapping[type, str]) -> GatedMlp | None:
    """Its linear layers must have been patched already. It changes nothing if it gives None."""
    mlp = None if foreign_forward(module) else recognise(module, activations)
    if mlp is None:
        return None
    layers = [getattr(module, name) for name in (mlp.gate, mlp.up)]
    # Packed bytes have no views, so two quantised halves would have to be two layers.
    is_quantized = mlp.gate != mlp.up and all(isinstance(layer, QuantizedLinear) for layer in layers)
    if not is_quantized and any(type(layer) is not TilewrightLinear for layer in layers):
        return None
    names = filter(None, (mlp.gate, mlp.up, mlp.activation_module))
    parts: Parts = tuple({name: own_class(getattr(module, name)) for name in names}.items())
    # The model's own product would broadcast.
    gate, up = (_weight_of(layer).shape for layer in layers)
    if not _may_skip(module, parts) or gate != up or (mlp.gate == mlp.up and gate[0] % 2):
        return None
    take_over(module, FusedMlp)
    module._tilewright_fusion = mlp, parts, is_quantized
    return mlp


class FusedMlp(Mixin):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        mlp, parts, is_quantized = self._tilewright_fusion
        if len(arguments) == 1 and not keywords and _may_skip(self, parts):
            x, gate, up = arguments[0], *(_weight_of(getattr(self, name)) for name in (mlp.gate, mlp.up))
            # A backward pass would have to compute again the products that the model's own forward saves.
            fits = takes_halves(x) if is_quantized else takes(x, gate, up)
            if fits and not needs_gradient(x, gate, up) and _are_together(self, mlp, x):
                if mlp.gate_half is not None:
                    halves = gate.chunk(2)
                    gate, up = halves[mlp.gate_half], halves[1 - mlp.gate_half]
                x = gated_linear(x, gate, up, activation=mlp.activation, config=config_of(self))
                for name in mlp.tail:
                    x = getattr(self, name)(x)
                return x
        return super().forward(*arguments, **keywords)


def _weight_of(layer: nn.Module) -> Any:
    return layer.quantized("weight") if isinstance(layer, QuantizedLinear) else layer.weight


def _are_together(module: nn.Module, mlp: GatedMlp, x: Tensor) -> bool:
    """accelerate's hooks would move x to each layer's device."""
    for name in (mlp.gate, mlp.up):
        if "_hf_hook" in (layer := module._modules[name]).__dict__:
            weight = layer.packed_weight if isinstance(layer, QuantizedLinear) else layer.weight
            if weight.device != x.device:
                return False
    return True


def _is_bare(part: nn.Module) -> bool:
    """Whether only its class's forward runs, after any move of its input to its device."""
    if "forward" not in part.__dict__:
        return True
    hook = part.__dict__.get("_hf_hook")
    only_moves = hook is None or (type(hook).__name__ == "AlignDevicesHook" and not hook.offload)
    return only_moves and (foreign_forward(part) is None or has_hub_kernel(part))


def _may_skip(module: nn.Module, parts: Parts) -> bool:
    """Asked at each call, since adapters, hooks and offloading are often added after `patch`."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return False
    for name, kind in parts:
        part = module._modules[name]
        is_watched = part._forward_hooks or part._forward_pre_hooks or not _is_bare(part)
        is_same = (part._own_class if isinstance(part, QuantizedLinear) else type(part)) is kind
        if is_watched or not is_same or getattr(part, "bias", None) is not None:
            return False
    return True
