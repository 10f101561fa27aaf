"""patch's rules for transformers, where a config chooses the attention and experts of all who hold it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, activations
from transformers.pytorch_utils import Conv1D

from tilewright.ops.grouped_matmul.problem import MAX_EXPERTS
from tilewright.torch._continuous_batching import init_continuous_batching
from tilewright.torch._inspection import names_in_forward, why_not
from tilewright.torch._layers import FLOATS, HALVES
from tilewright.torch._quantized.layers import QuantizedModule
from tilewright.torch._recognition.expert_gate import recognise
from tilewright.torch._report import Report
from tilewright.torch._transformers import (
    NAME,
    REFUSED_OPTIONS,
    TilewrightConv1D,
    attention_forward,
)

CLASSES = {Conv1D: (TilewrightConv1D, "matmul")}
ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
# Settings that ask of attention what our kernels lack.
REFUSED_SETTINGS = (
    "attention_chunk_size",
    "use_bidirectional_attention",  # Gemma's: a two-sided window, or one mask for text and another for images
    "use_relative_position_bias",
    "use_shared_relative_position_bias",
    "output_attentions",
)

Modules = dict[str, Any]


def patch(model: nn.Module, report: Report, attention: bool, experts: bool) -> None:
    modules = dict(model.named_modules())
    _unshare_configs(modules)
    owners = [module for module in modules.values() if isinstance(module, PreTrainedModel)]

    layers = {
        name: one for name, one in modules.items() if "ALL_ATTENTION_FUNCTIONS" in names_in_forward(one)
    }
    _switch(
        layers,
        "_attn_implementation",
        lambda layer: _why_not_attention(layer, owners) if attention else "attention=False",
        lambda layer: "attention",
        report,
    )
    for owner in owners:
        if owner.config._attn_implementation == NAME and hasattr(owner, "init_continuous_batching"):
            owner.init_continuous_batching = functools.partial(init_continuous_batching, owner)
    for name, module in modules.items():
        kind = type(module).__name__
        inner = (one for one in module.modules() if one is not module)
        is_innermost = "Attention" in kind and not any("Attention" in type(one).__name__ for one in inner)
        if is_innermost and name not in layers:
            report.left[name] = f"{kind} computes its attention itself, not through transformers' interface"

    stacks = {name: x for name, x in modules.items() if hasattr(x, "_apply_gate") and hasattr(x, "has_gate")}
    for name, layer in list(stacks.items()):
        if isinstance(layer, QuantizedModule):
            format = stacks.pop(name).quantized("down_proj").format
            report.replaced[name] = f"{_choose_experts_op(layer)}, of {format} weights"
    _switch(
        stacks,
        "_experts_implementation",
        lambda layer: _why_not_experts(layer) if experts else "experts=False",
        _choose_experts_op,
        report,
    )


def _unshare_configs(modules: Modules) -> None:
    """A model keeps the very config that it was built from, and so does any other built from that one."""
    copies: dict[int, Any] = {}
    for module in modules.values():
        for attribute, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                # The model's quantizer notes in this one whether the weights are still compressed.
                quantization = getattr(value, "quantization_config", None)
                copies.setdefault(id(quantization), quantization)
                setattr(module, attribute, copy.deepcopy(value, copies))


def _switch(
    layers: Modules,
    setting: str,
    objection: Callable[[Any], str | None],
    op: Callable[[Any], str],
    report: Report,
) -> None:
    """The layers that share a config switch together, or not at all."""
    by_config: dict[int, Modules] = {}
    for name, layer in layers.items():
        by_config.setdefault(id(getattr(layer, "config", None)), {})[name] = layer
    for group in by_config.values():
        first, *_ = group.values()
        config = getattr(first, "config", None)
        current = getattr(config, setting, None)
        reason = next(filter(None, map(objection, group.values())), None) if config else "it holds no config"
        # Given as a dict, a choice does not pass to sub-configs.
        if reason:
            report.left |= {name: report.left.get(name, reason) for name in group}
            if current == NAME:
                setattr(config, setting, {"": getattr(first, "_before_tilewright", "eager")})
        else:
            report.replaced |= {name: op(layer) for name, layer in group.items()}
            if current != NAME:
                for layer in group.values():
                    layer._before_tilewright = current
                # Unpickling a function imports its module, and this one's registers NAME.
                first._registers_tilewright = attention_forward
                setattr(config, setting, {"": NAME})


def _why_not_attention(layer: Any, models: list[PreTrainedModel]) -> str | None:
    owners = [model for model in models if model.config is layer.config]
    if not owners:
        return "the model that makes its mask is not among those patched"
    # A model that supports neither may compute with its mask, and ours is no tensor.
    if not all(model._supports_attention_backend or model._supports_flash_attn for model in owners):
        return f"{type(owners[0]).__name__} supports only the attention that transformers ships"
    lacking = [setting for setting in REFUSED_SETTINGS if getattr(layer.config, setting, None)]
    lacking += [option for option in REFUSED_OPTIONS if option in names_in_forward(layer)]
    lacking += [name for name, _ in layer.named_parameters() if "position_bias" in name]
    if lacking:
        return f"our kernels have no {lacking[0]}"
    dtypes = {weight.dtype for weight in layer.parameters() if weight.is_floating_point()}
    return f"it is {min(map(str, dtypes))}" if dtypes and dtypes.isdisjoint(FLOATS) else None


def _choose_experts_op(layer: Any) -> str:
    layer._tilewright_gate = recognise(layer, ACTIVATIONS)
    return "moe" if layer._tilewright_gate else "grouped_matmul"


def _why_not_experts(layer: Any) -> str | None:
    if getattr(layer, "has_post_expert_norm", False):
        return "each expert's result is normalised"
    weights = [weight for weight in layer.parameters(recurse=False) if weight.dim() == 3]
    if len(weights) != 2:
        return "its weights are not two stacks of matrices"
    if len(weights[0]) > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS} experts"
    return why_not(layer, weights, HALVES)
