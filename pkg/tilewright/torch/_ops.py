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
from tilewright.core.hints import Activation, Padding, Precision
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
    activation: Activation | str | None = None,
    out_dtype: torch.dtype | str | None = None,
    precision: Precision | str = "strict",
) -> Tensor:
    """Computes `activation(a @ b + bias)` as `tilewright.matmul` does, with gradients and autocast.

    Args:
        a: `[..., M, K]` or `[K]`, in float16, bfloat16 or float32.
        b: `[..., K, N]` or `[K]`, in the same dtype. The leading axes of `a` and `b` broadcast.
        bias: `[N]`, in any of the three dtypes. Autocast leaves it alone.
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu" or None.
        out_dtype: float16, bfloat16 or float32; by default the operands' dtype.
        precision: For float32 operands, "strict" or "tf32", whatever `torch.backends` says.

    Returns:
        A contiguous tensor `[..., M, N]`, less the axis that a vector lacks.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call.

    Example:
        >>> a = torch.ones(8, 16, 64, dtype=torch.bfloat16, device=device)
        >>> tilewright.torch.matmul(a, a.mT).shape
        torch.Size([8, 16, 16])
    """
    if needs_dispatcher(a, b, bias):
        return _MATMUL(a, b, bias, activation, _torch_dtype(out_dtype), precision)
    return MATMUL.run((a, b, bias), (activation, out_dtype, precision, None), None, None)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | str | None = None,
    out_dtype: torch.dtype | str | None = None,
    precision: Precision | str = "strict",
) -> Tensor:
    """Computes `activation(x @ weight.T + bias)` as `tilewright.linear` does, with gradients and autocast.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32.
        weight: `[N, K]`, in the same dtype.
        bias: `[N]`, in any of the three dtypes. Autocast leaves it alone.
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu" or None.
        out_dtype: float16, bfloat16 or float32; by default the operands' dtype.
        precision: For float32 operands, "strict" or "tf32", whatever `torch.backends` says.

    Returns:
        A contiguous tensor `[..., N]`.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call.

    Example:
        >>> x = torch.ones(16, 64, dtype=torch.bfloat16, device=device)
        >>> weight = torch.ones(32, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        >>> tilewright.torch.linear(x, weight, activation="relu").sum().backward()
        >>> weight.grad.shape
        torch.Size([32, 64])
    """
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
    """Computes `softmax(scale * q @ k.mT) @ v` as `tilewright.attention` does. It has no gradient.

    Args:
        q: `[..., H, Sq, D]` or `[Sq, D]`, in float16, bfloat16 or float32. Autocast converts q, k and v.
        k: `[..., Hk, Sk, D]`, where Hk divides H.
        v: `[..., Hk, Sk, Dv]`.
        causal: "top_left" as torch's `is_causal`, "bottom_right" for a KV cache, or True if Sq equals Sk.
        scale: Multiplies the scores; by default `1 / sqrt(D)`.
        window: With a causal mask, a query sees only its last `window` keys, its own position included.
        sinks: `[H]`: one more logit for each head in the softmax's denominator.
        kv_start: int32 `[...]`: each sequence's first valid key.
        kv_end: int32 `[...]`: one past each sequence's last valid key.
        return_lse: Whether to return the natural log of each softmax's denominator too.

    Returns:
        `[..., H, Sq, Dv]`, which lies in memory as `[..., Sq, H, Dv]`, so that merging its heads copies
        nothing. With `return_lse`, the pair of that and a float32 tensor `[..., H, Sq]`.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call, or a backward pass reaches it.

    Example:
        >>> q = torch.ones(1, 4, 16, 64, dtype=torch.bfloat16, device=device)
        >>> tilewright.torch.attention(q, q, q, causal=True).transpose(1, 2).is_contiguous()
        True
    """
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
    """Multiplies each row by its own expert, as `tilewright.grouped_matmul` does. It has no gradient.

    Args:
        x: `[M, K]` or `[M, top_k, K]`, in float16 or bfloat16. Autocast converts x and weights.
        weights: `[E, N, K]`, in the same dtype.
        expert_ids: `[M]` or `[M, top_k]`, in int32, uint32 or int64. An id outside `[0, E)` gives zeros.
        offsets: In place of `expert_ids`, for sorted rows: int32 `[E]`, where each expert's rows end.
        bias: `[E, N]`, in float16, bfloat16 or float32.

    Returns:
        A contiguous tensor `[M, N]` or `[M, top_k, N]`.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call, or a backward pass reaches it.

    Example:
        >>> weights = torch.ones(8, 32, 64, dtype=torch.bfloat16, device=device)
        >>> x, expert_ids = weights.new_ones(3, 64), torch.tensor([0, 5, 2], device=device)
        >>> tilewright.torch.grouped_matmul(x, weights, expert_ids).shape
        torch.Size([3, 32])
    """
    tensors = (x, weights, expert_ids, offsets, bias)
    return (_GROUPED_MATMUL if needs_dispatcher(*tensors) else _grouped_matmul)(*tensors)


def moe(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
    """Computes a layer of SwiGLU experts, as `tilewright.moe` does. It has no gradient.

    Args:
        x: `[M, K]`, in float16 or bfloat16. Autocast converts x, gate_up and down.
        gate_up: `[E, 2I, K]`, with the gate's rows first.
        down: `[E, K, I]`.
        expert_ids: `[M, top_k]`, in int32, uint32 or int64. An id outside `[0, E)` adds nothing.
        routing_weights: `[M, top_k]`, in float16, bfloat16 or float32.

    Returns:
        A contiguous tensor `[M, K]`.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call, or a backward pass reaches it.

    Example:
        >>> x = torch.ones(3, 64, dtype=torch.bfloat16, device=device)
        >>> gate_up, down = x.new_ones(8, 256, 64), x.new_ones(8, 64, 128)
        >>> routing_weights, expert_ids = torch.rand(3, 8, device=device).softmax(-1).topk(2)
        >>> tilewright.torch.moe(x, gate_up, down, expert_ids, routing_weights).shape
        torch.Size([3, 64])
    """
    tensors = (x, gate_up, down, expert_ids, routing_weights)
    return (_MOE if needs_dispatcher(*tensors) else tw.moe)(*tensors)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Padding | str = 0,
    dilation: int | Sequence[int] = 1,
    activation: Activation | str | None = None,
) -> Tensor:
    """Computes a convolution and its activation, as `tilewright.conv2d` does. It has no gradient.

    Args:
        x: `[N, C, H, W]` or `[C, H, W]`, in float16 or bfloat16. Autocast converts x and weight.
        weight: `[O, C, R, S]`. The call is fastest if both are channels-last.
        bias: `[O]`, in float16, bfloat16 or float32.
        stride: An integer, or a pair (height, width).
        padding: An integer, a pair, "valid", or "same", which needs a stride of 1.
        dilation: An integer, or a pair.
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu" or None.

    Returns:
        `[N, O, H_out, W_out]` or `[O, H_out, W_out]`: channels-last if x or weight is, and else contiguous.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call, or a backward pass reaches it.

    Example:
        >>> x = torch.ones(2, 16, 14, 14, dtype=torch.bfloat16, device=device)
        >>> tilewright.torch.conv2d(x, x.new_ones(32, 16, 3, 3), padding="same").shape
        torch.Size([2, 32, 14, 14])
    """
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
