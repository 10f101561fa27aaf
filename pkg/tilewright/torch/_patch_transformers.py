"""patch's rules for transformers, where a config chooses the attention and experts of all who hold it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, activations
from transformers.integrations import hub_kernels
from transformers.pytorch_utils import Conv1D

from tilewright.ops.attention.problem import MLA_HEADS
from tilewright.ops.grouped_matmul.problem import MAX_EXPERTS
from tilewright.torch._continuous_batching import init_continuous_batching
from tilewright.torch._inspection import names_in_forward, why_not, why_ragged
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
# What layers call the size of a head of keys.
HEAD_SIZES = ("qk_head_dim", "head_dim", "attention_head_size", "head_size")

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
        _choose_attention_op,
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


def unpatch(model: nn.Module) -> None:
    if any("_tilewright_had_hub_kernel" in vars(module) for module in model.modules()):
        owner = next((one for one in model.modules() if getattr(one, "use_kernels", False)), None)
        if owner is not None:
            hub_kernels.kernelize(owner)
    for module in model.modules():
        config, own = getattr(module, "config", None), vars(module)
        if getattr(own.get("init_continuous_batching"), "func", None) is init_continuous_batching:
            del module.init_continuous_batching
        if "_before_tilewright" in own:
            setting = "_experts_implementation" if hasattr(module, "_apply_gate") else "_attn_implementation"
            if getattr(config, setting) == NAME:
                setattr(config, setting, {"": module._before_tilewright})
        own.pop("_before_tilewright", None)
        own.pop("_registers_tilewright", None)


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
    if "prepare_dynamic_mask" in names_in_forward(layer):
        return "it computes a bias from its mask, and our kernels have none"
    return _why_slow_attention(layer, owners[0])


def _why_slow_attention(layer: Any, owner: PreTrainedModel) -> str | None:
    def matrices_in(module: nn.Module) -> set[torch.dtype]:
        return {x.dtype for x in module.parameters() if x.dim() > 1 and x.dtype in (*FLOATS, torch.float64)}

    dtypes = matrices_in(layer) or matrices_in(owner)  # a quantised layer has none
    if dtypes and dtypes.isdisjoint(HALVES):
        return f"it is {min(map(str, dtypes))}, and our fast kernels take only float16 and bfloat16"
    sizes = [size for name in HEAD_SIZES if type(size := getattr(layer, name, None)) is int]
    keys, values = sizes[:1], [getattr(layer, "v_head_dim", None) or size for size in sizes[:1]]
    for size, widest in zip((*keys, *values), MLA_HEADS, strict=False):
        if size > widest:
            return f"it has heads of {size}, and our fast kernels' hold at most {widest}"
    return why_ragged("heads", *keys, *values)


def _choose_attention_op(layer: Any) -> str:
    """Each model has an eager attention of its own, which its layer names as the default."""
    scope = inspect.unwrap(type(layer).forward).__globals__
    names = sorted(name for name in names_in_forward(layer) if name.endswith("eager_attention_forward"))
    layer._tilewright_eager = scope.get(names[0]) if names else None
    return "attention"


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
    return why_not(layer, weights, HALVES) or why_ragged(
        "a K or I", *weights[0].shape[1:], *weights[1].shape[1:]
    )
