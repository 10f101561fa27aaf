"""Each op three times over: as users call it, as it runs, and as a fake that gives only its result's layout.

A schema has no defaults, since the dispatcher drops arguments that equal theirs before it calls a rule.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.core.matrices import broadcast_shape
from tilewright.dtypes import as_dtype
from tilewright.ops.attention import ATTENTION
from tilewright.ops.attention.problem import Alignment
from tilewright.ops.conv2d import CONV2D, is_channels_last, result_strides, sweeps_of
from tilewright.ops.grouped_matmul import GROUPED_MATMUL
from tilewright.ops.grouped_matmul.moe import MOE
from tilewright.ops.matmul import LINEAR, MATMUL
from tilewright.runtime.op import Op
from tilewright.torch._gradients import ProductGradient
from tilewright.torch._library import check, define, needs_dispatcher


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | str | None = None,
    precision: str = "strict",
) -> Tensor:
    """tw.matmul, with a gradient."""
    if needs_dispatcher(a, b, bias):
        return _MATMUL(a, b, bias, activation, _torch_dtype(out_dtype), precision)
    return MATMUL.run((a, b, bias), (activation, out_dtype, precision, None), None, None)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | str | None = None,
    precision: str = "strict",
) -> Tensor:
    """tw.linear, with a gradient."""
    if needs_dispatcher(x, weight, bias):
        return _LINEAR(x, weight, bias, activation, _torch_dtype(out_dtype), precision)
    return LINEAR.run((x, weight, bias), (activation, out_dtype, precision, None), None, None)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | Alignment = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    kv_start: Tensor | None = None,
    kv_end: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """tw.attention. The result is [..., H, S, D] and lies in memory as [..., S, H, D]."""
    arguments = (q, k, v, sinks, kv_start, kv_end, str(causal), scale, window)
    if needs_dispatcher(q, k, v, sinks, kv_start, kv_end):
        return (_ATTENTION_WITH_LSE if return_lse else _ATTENTION)(*arguments)
    return _attention(*arguments, return_lse)


def grouped_matmul(
    x: Tensor,
    weights: Tensor,
    expert_ids: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """tw.grouped_matmul."""
    tensors = (x, weights, expert_ids, offsets, bias)
    return (_GROUPED_MATMUL if needs_dispatcher(*tensors) else _grouped_matmul)(*tensors)


def moe(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
    """tw.moe."""
    tensors = (x, gate_up, down, expert_ids, routing_weights)
    return (_MOE if needs_dispatcher(*tensors) else tw.moe)(*tensors)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    activation: str | None = None,
) -> Tensor:
    """tw.conv2d. The result is channels-last if x or weight is."""
    if needs_dispatcher(x, weight, bias):
        sizes, name = (0, padding) if isinstance(padding, str) else (padding, None)
        return _CONV2D(x, weight, bias, _listed(stride), _listed(sizes), name, _listed(dilation), activation)
    return tw.conv2d(
        x, weight, bias, stride=stride, padding=padding, dilation=dilation, activation=activation
    )


def _listed(sizes: int | Sequence[int]) -> list[int]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes]


def _torch_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else getattr(torch, _dtype_name(dtype))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _dtype_name(dtype: object) -> str:
    return as_dtype(dtype).name


def _define_product(op: Op, operands: str) -> Any:
    def real(a: Tensor, b: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        return op.run((a, b, bias), (*options, None), None, None)

    def fake(a: Tensor, b: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        named = dict(zip(op.options, options, strict=True))
        check(op, a, b, bias=bias, **named)
        b = b.mT if op is LINEAR else b
        batches = broadcast_shape(a.shape[:-2], b.shape[:-2], "the batch axes")
        shape = (*batches, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))
        return a.new_empty(shape, dtype=named["out_dtype"])

    schema = f"{op.name}({operands}, Tensor? bias, str? activation, ScalarType? out_dtype, str precision)"
    return define(f"{schema} -> Tensor", real, fake, autocast=2, gradient=ProductGradient(op is LINEAR))


# A schema has no type for "a bool or a string".
_CAUSAL = {"False": False, "True": True}


def _attention_result(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """With each position's heads side by side, the next layer's reshape copies nothing."""
    batches = q.shape[:-3]
    for other in (k.shape[:-3], v.shape[:-3]):
        if other != batches:
            batches = broadcast_shape(batches, other, "the batches of q, k and v")
    shape = (*batches, *q.shape[-3:-1], *v.shape[-1:])
    order = list(range(len(shape)))
    order[-3:-1] = reversed(order[-3:-1])
    return torch.empty_permuted(shape, order, dtype=q.dtype, device=q.device)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_start: Tensor | None,
    kv_end: Tensor | None,
    causal: str,
    scale: float | None,
    window: int | None,
    return_lse: bool = False,
) -> Any:
    options = (_CAUSAL.get(causal, causal), scale, window, return_lse, None)
    return ATTENTION.run((q, k, v, sinks, kv_start, kv_end), options, _attention_result(q, k, v), None)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    named = dict(zip(("sinks", "kv_start", "kv_end", "causal", "scale", "window"), others, strict=True))
    check(ATTENTION, q, k, v, **named | {"causal": _CAUSAL.get(named["causal"], named["causal"])})
    return _attention_result(q, k, v)


def _fake_attention_with_lse(*arguments: Any) -> tuple[Tensor, Tensor]:
    result = _fake_attention(*arguments)
    return result, result.new_empty(result.shape[:-1], dtype=torch.float32)


def _grouped_matmul(*tensors: Tensor | None) -> Tensor:
    return GROUPED_MATMUL.run(tensors, (None,), None, None)


def _fake_grouped_matmul(
    x: Tensor, weights: Tensor, expert_ids: Tensor | None, offsets: Tensor | None, bias: Tensor | None
) -> Tensor:
    check(GROUPED_MATMUL, x, weights, expert_ids, offsets=offsets, bias=bias)
    return x.new_empty((*(x.shape[:1] if expert_ids is None else expert_ids.shape), weights.shape[1]))


def _fake_moe(x: Tensor, *others: Tensor) -> Tensor:
    check(MOE, x, *others)
    return x.new_empty(x.shape)


def _conv2d_options(
    stride: list[int],
    padding: list[int],
    padding_name: str | None,
    dilation: list[int],
    activation: str | None,
) -> dict[str, Any]:
    padded = padding if padding_name is None else padding_name
    return {"stride": stride, "padding": padded, "dilation": dilation, "activation": activation}


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    # The copy of an expanded host tensor has other strides, from which the op might choose another layout.
    out = _fake_conv2d(x, weight, bias, *options) if x.is_cpu else None
    return tw.conv2d(x, weight, bias, out=out, **_conv2d_options(*options))


def _fake_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    named = _conv2d_options(*options)
    check(CONV2D, x, weight, bias, **named)
    down, across = sweeps_of(x.shape, weight.shape, named["stride"], named["padding"], named["dilation"])
    shape = (*x.shape[:-3], weight.shape[0], down.outputs, across.outputs)
    channels_last = any(is_channels_last(one.shape, one.stride()) for one in (x, weight))
    return x.new_empty_strided(shape, result_strides(shape, channels_last))


_MATMUL = _define_product(MATMUL, "Tensor a, Tensor b")
_LINEAR = _define_product(LINEAR, "Tensor x, Tensor weight")
_ATTENTION_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? kv_start, Tensor? kv_end, "
    "str causal, float? scale, SymInt? window"
)
_ATTENTION = define(f"attention({_ATTENTION_ARGUMENTS}) -> Tensor", _attention, _fake_attention, autocast=3)
_ATTENTION_WITH_LSE = define(
    f"attention_with_lse({_ATTENTION_ARGUMENTS}) -> (Tensor, Tensor)",
    functools.partial(_attention, return_lse=True),
    _fake_attention_with_lse,
    autocast=3,
)
_GROUPED_MATMUL = define(
    "grouped_matmul(Tensor x, Tensor weights, Tensor? expert_ids, Tensor? offsets, Tensor? bias) -> Tensor",
    _grouped_matmul,
    _fake_grouped_matmul,
    autocast=2,
)
_MOE = define(
    "moe(Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor routing_weights) -> Tensor",
    tw.moe,
    _fake_moe,
    autocast=3,
)
_CONV2D = define(
    "conv2d(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, str? padding_name, "
    "int[] dilation, str? activation) -> Tensor",
    _conv2d,
    _fake_conv2d,
    autocast=2,
)
