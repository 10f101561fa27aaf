"""What a patched transformers model runs. Importing this registers it, under a name that only they use."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import moe as experts_interface
from transformers.pytorch_utils import Conv1D

from tilewright.errors import UnsupportedError
from tilewright.torch._flash_attn import append
from tilewright.torch._layers import (
    are_plain,
    config_of,
    invariance_of,
    steps_aside_for_autograd,
    takes_halves,
    warn_once,
)
from tilewright.torch._masks import WAY_OUT, KeyRanges, boundaries_of, key_ranges
from tilewright.torch._ops import attention, grouped_matmul, matmul, moe, varlen_attention
from tilewright.torch._own_attention import own_attention

NAME = "tilewright"
# Options of an attention function that change its result, and that our kernels lack.
REFUSED_OPTIONS = ("position_bias", "indices", "block_indices", "head_mask")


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
    softcap: float | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    **options: Any,
) -> Any:
    ranges = _unmasked(module, query, key, options) if attention_mask is None else attention_mask
    if isinstance(ranges, KeyRanges):
        _check_against_layer(module, ranges, query, key, options)
    if _steps_aside(module, ranges, dropout, options, query, key, value, s_aux):
        if isinstance(ranges, KeyRanges):
            ranges = _with_boundaries(module, ranges, query, options)
        given = {"s_aux": s_aux, "softcap": softcap}
        options |= {name: x for name, x in given.items() if x is not None}
        return own_attention(
            module, query, key, value, ranges, options | {"dropout": dropout, "scaling": scaling}
        )
    assert isinstance(ranges, KeyRanges)

    shared: dict[str, Any] = {
        "scale": scaling,
        "window": ranges.window,
        "softcap": softcap or None,
        "sinks": s_aux,
        "config": invariance_of(module),
    }
    starts, key_starts = _boundaries(module, ranges, query, options)
    if starts is None or key_starts is None:
        result = attention(
            query,
            key,
            value,
            causal=ranges.causal or False,
            kv_start=ranges.start,
            kv_end=ranges.end,
            **shared,
        )
        return result.transpose(1, 2), None

    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    table = options.get("block_table")
    if table is not None and k_cache is not None and v_cache is not None:
        # A step of decoding, whose keys are not in the cache yet. Each row of q is a sequence, or padding.
        before = key_starts[: len(q) + 1].diff() - 1
        shared |= {
            "page_table": table,
            "seqlens_k": append(k[:, None], v[:, None], k_cache, v_cache, table, before),
        }
        k, v, key_starts = k_cache, v_cache, None
    result = varlen_attention(q, k, v, starts, key_starts, causal=ranges.causal is not None, **shared)
    return result.unflatten(0, (query.shape[0], query.shape[2])), None


def _steps_aside(
    module: nn.Module, mask: object, dropout: float, options: dict[str, Any], *operands: Any
) -> bool:
    """Whether the call is for the model's own attention."""
    if dropout or not are_plain(*operands) or steps_aside_for_autograd(module, "attention", *operands):
        return True
    if not isinstance(mask, KeyRanges):
        cause = "its mask is not one range of keys for each sequence"
        warn_once(module, "attention", cause, "pass a mask of [batch, keys] with padding only on the left")
        return True
    for name, option in options.items():
        # An unknown tensor of reals can only be meant for the scores.
        is_real = isinstance(option, Tensor) and option.is_floating_point()
        is_asked = option is not None if name in REFUSED_OPTIONS else name == "output_attentions" and option
        if is_real or is_asked:
            warn_once(module, "attention", f"ours has no {name}", "leave that out")
            return True
    return False


def _check_against_layer(
    module: nn.Module, ranges: KeyRanges, query: Tensor, key: Tensor, options: dict[str, Any]
) -> None:
    # Eager attention follows the mask. The others follow the layer, always or unless there is padding.
    disagree = ranges.causal and query.shape[2] > 1 and not _is_causal(module, options)
    if disagree and getattr(module, "_before_tilewright", None) != "eager":
        raise UnsupportedError(
            f"the model's mask is causal and its {type(module).__name__} is not: pass the model "
            f"is_causal=False, or {WAY_OUT}"
        )
    if ranges.keys != key.shape[2] and (ranges.causal or ranges.start is not None):
        raise UnsupportedError(f"the mask is for {ranges.keys} keys and there are {key.shape[2]}: {WAY_OUT}")


def _with_boundaries(
    module: nn.Module, ranges: KeyRanges, query: Tensor, options: dict[str, Any]
) -> KeyRanges:
    starts, _ = _boundaries(module, ranges, query, options)
    if starts is not None and ranges.keys != query.shape[2]:
        raise UnsupportedError(f"only Tilewright's attention takes packed sequences with a cache: {WAY_OUT}")
    return ranges._replace(boundaries=starts)


def _boundaries(
    module: nn.Module, ranges: KeyRanges, query: Tensor, options: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """Of packed sequences, among the queries and among the keys."""
    if (starts := options.get("cu_seq_lens_q")) is not None:
        key_starts = options.get("cu_seq_lens_k")
        if key_starts is None or ranges.start is not None or ranges.end is not None:
            raise UnsupportedError(
                "with cu_seq_lens_q, Tilewright's attention needs cu_seq_lens_k and no attention_mask: "
                f"{WAY_OUT}"
            )
        return starts.int(), key_starts.int()
    # With a cache, transformers' mask does not show packing, but its flash attention still looks for that.
    positions, (batch, _, queries, _) = options.get("position_ids"), query.shape
    is_whole_row = ranges.start is None and ranges.boundaries is None and ranges.keys == queries > 1
    was_flash = "flash" in (getattr(module, "_before_tilewright", None) or "")
    if (
        was_flash
        and is_whole_row
        and batch == 1
        and positions is not None
        and positions.shape == (1, queries)
    ):
        memo = {} if ranges.memo is None else ranges.memo
        if "packed" not in memo:
            memo["packed"] = boundaries_of(positions[:, 1:] != positions.min())
        return memo["packed"], memo["packed"]
    return ranges.boundaries, ranges.boundaries


def _unmasked(module: nn.Module, query: Tensor, key: Tensor, options: dict[str, Any]) -> KeyRanges:
    """Without a mask, the layer says whether it is causal, as it does to PyTorch's attention."""
    size, is_causal = options.get("sliding_window"), _is_causal(module, options)
    if options.get("cu_seq_lens_q") is not None:
        return KeyRanges(
            key.shape[2], "bottom_right" if is_causal else None, size and (size - 1, size - 1), None, None
        )
    if size is not None and size < key.shape[2]:
        raise UnsupportedError(f"Tilewright's attention needs a mask for a window: {WAY_OUT}")
    return KeyRanges(key.shape[2], "top_left" if is_causal and query.shape[2] > 1 else None, None, None, None)


def _is_causal(module: nn.Module, options: dict[str, Any]) -> bool:
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if not (takes_halves(hidden_states) and are_plain(hidden_states, up, down)):
        return inspect.unwrap(type(module).forward)(module, hidden_states, top_k_index, top_k_weights)
    if steps_aside_for_autograd(
        module, "experts", hidden_states, top_k_weights, up, down, *biases_of(module)
    ):
        before = getattr(module, "_before_tilewright", None) or "eager"
        own = experts_interface.ALL_EXPERTS_FUNCTIONS.get_interface(
            before, inspect.unwrap(type(module).forward)
        )
        return own(module, hidden_states, top_k_index, top_k_weights)
    if module.is_transposed:
        up, down = up.mT, down.mT
    return run_experts(module, hidden_states, up, down, top_k_index, top_k_weights)


def biases_of(experts: Any) -> tuple[Tensor | None, Tensor | None]:
    if not experts.has_bias:
        return None, None
    return experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias, experts.down_proj_bias


def run_experts(
    module: Any, hidden_states: Tensor, up: Any, down: Any, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """`up` and `down` are `[E, N, K]`, and may be quantised."""
    config, (up_bias, down_bias) = config_of(module), biases_of(module)
    gate = getattr(module, "_tilewright_gate", None)
    if gate is not None and gate.holds_for(module):
        activation, limit, interleaved = gate.glu
        return moe(
            *(hidden_states, up, down, top_k_index, top_k_weights),
            gate_up_bias=up_bias,
            down_bias=down_bias,
            activation=activation,
            limit=limit,
            interleaved=interleaved,
            config=config,
        ).to(hidden_states.dtype)

    inner = grouped_matmul(hidden_states, up, top_k_index, bias=up_bias, config=config).flatten(0, 1)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    products = grouped_matmul(
        inner.unflatten(0, top_k_index.shape), down, top_k_index, bias=down_bias, config=config
    )
    return (products * top_k_weights.float().unsqueeze(-1)).sum(1).to(hidden_states.dtype)


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, key_ranges)
experts_interface.ExpertsInterface.register(NAME, experts_forward)
