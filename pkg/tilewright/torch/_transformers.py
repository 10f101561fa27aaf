"""What a patched transformers model runs. Importing this registers it, under a name that only they use."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import SiLUActivation
from transformers.integrations import moe as experts_interface
from transformers.pytorch_utils import Conv1D

from tilewright.errors import UnsupportedError
from tilewright.torch._layers import are_plain, config_of
from tilewright.torch._masks import WAY_OUT, KeyRanges, key_ranges
from tilewright.torch._ops import attention, grouped_matmul, matmul, moe

NAME = "tilewright"
# Options of an attention function that change its result, and that our kernels lack.
REFUSED_OPTIONS = ("softcap", "position_bias", "indices", "block_indices", "head_mask")


class TilewrightConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        if not are_plain(x, self.weight, self.bias):
            return super().forward(x)
        return matmul(x, self.weight, bias=self.bias, config=config_of(self))


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: KeyRanges | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise UnsupportedError(f"Tilewright's attention has no dropout: call model.eval(), or {WAY_OUT}")
    for name, option in options.items():
        # An unknown tensor of reals can only be meant for the scores.
        is_real = isinstance(option, Tensor) and option.is_floating_point()
        if (
            is_real
            or (name in REFUSED_OPTIONS and option is not None)
            or (name == "output_attentions" and option)
        ):
            raise UnsupportedError(f"Tilewright's attention has no {name}: {WAY_OUT}")

    # transformers' mask shows packing only where no cache is in use.
    if options.get("cu_seq_lens_q") is not None:
        raise UnsupportedError(f"Tilewright's attention takes no packed sequences: {WAY_OUT}")

    ranges = _unmasked(module, query, key, options) if attention_mask is None else attention_mask
    if not isinstance(ranges, KeyRanges):
        raise UnsupportedError(
            f"Tilewright's attention takes no mask of shape {tuple(ranges.shape)}: pass the model one of "
            f"[batch, keys], patch the outermost model if that made the mask, or {WAY_OUT}"
        )
    # Eager attention follows the mask. The others follow the layer, always or unless there is padding.
    disagree = ranges.causal and query.shape[2] > 1 and not _is_causal(module, options)
    if disagree and getattr(module, "_before_tilewright", None) != "eager":
        raise UnsupportedError(
            f"the model's mask is causal and its {type(module).__name__} is not: pass the model "
            f"is_causal=False, or {WAY_OUT}"
        )
    if ranges.keys != key.shape[2] and (ranges.causal or ranges.start is not None):
        raise UnsupportedError(f"the mask is for {ranges.keys} keys and there are {key.shape[2]}: {WAY_OUT}")
    result = attention(
        query,
        key,
        value,
        causal=ranges.causal or False,
        scale=scaling,
        window=ranges.window,
        sinks=s_aux,
        kv_start=ranges.start,
        kv_end=ranges.end,
    )
    return result.transpose(1, 2), None


def _unmasked(module: nn.Module, query: Tensor, key: Tensor, options: dict[str, Any]) -> KeyRanges:
    """Without a mask, the layer says whether it is causal, as it does to PyTorch's attention."""
    window = options.get("sliding_window")
    if window is not None and window < key.shape[2]:
        raise UnsupportedError(f"Tilewright's attention needs a mask for a window: {WAY_OUT}")
    is_causal = _is_causal(module, options) and query.shape[2] > 1
    return KeyRanges(key.shape[2], "top_left" if is_causal else None, None, None, None)


def _is_causal(module: nn.Module, options: dict[str, Any]) -> bool:
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    if not are_plain(hidden_states, up, down):
        return inspect.unwrap(type(module).forward)(module, hidden_states, top_k_index, top_k_weights)
    config = config_of(module)
    if module.is_transposed:
        up, down = up.mT, down.mT
    if is_swiglu(module):
        return moe(hidden_states, up, down, top_k_index, top_k_weights, config=config).to(hidden_states.dtype)

    up_bias, down_bias = (
        (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    )
    inner = grouped_matmul(hidden_states, up, top_k_index, bias=up_bias, config=config).flatten(0, 1)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    products = grouped_matmul(
        inner.unflatten(0, top_k_index.shape), down, top_k_index, bias=down_bias, config=config
    )
    return (products * top_k_weights.float().unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def is_swiglu(module: Any) -> bool:
    return bool(
        module.has_gate
        and not module.has_bias
        and type(module)._apply_gate is experts_interface._default_apply_gate
        and (isinstance(module.act_fn, (nn.SiLU, SiLUActivation)) or module.act_fn is nn.functional.silu)
    )


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, key_ranges)
experts_interface.ExpertsInterface.register(NAME, experts_forward)
