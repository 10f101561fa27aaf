"""The functions of tilewright.torch. All else about each op is derived from ours: see _library.py."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright.config import Config
from tilewright.core.checks import hashable
from tilewright.core.hints import Activation, Padding, Precision
from tilewright.core.lowering import Operand, Result
from tilewright.ops.attention import ATTENTION
from tilewright.ops.attention.checks import Window
from tilewright.ops.attention.problem import Alignment
from tilewright.ops.attention.varlen import VARLEN_ATTENTION
from tilewright.ops.conv2d import CONV2D
from tilewright.ops.gated_linear import GATED_LINEAR
from tilewright.ops.grouped_matmul import GROUPED_MATMUL
from tilewright.ops.grouped_matmul.moe import MOE
from tilewright.ops.matmul import LINEAR, MATMUL
from tilewright.ops.quantize_fp8 import QUANTIZE_FP8
from tilewright.ops.quantized_weight import DEQUANTIZE, QuantizedWeight
from tilewright.ops.scaled_matmul import SCALED_MATMUL
from tilewright.ops.write_kv_cache import WRITE_KV_CACHE
from tilewright.torch import _batching, _flops
from tilewright.torch._gradients import GatedProduct, Product
from tilewright.torch._library import TorchOp
from tilewright.torch._schema import as_flag


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: Activation | str | None = None,
    out_dtype: torch.dtype | str | None = None,
    precision: Precision | str = "strict",
    residual: Tensor | None = None,
    config: Config | None = None,
) -> Tensor:
    """Computes `activation(a @ b + bias) + residual` as `tilewright.matmul` does, with gradients.

    Args:
        a: `[..., M, K]` or `[K]`, in float16, bfloat16 or float32.
        b: `[..., K, N]` or `[K]`, in the same dtype. The leading axes of `a` and `b` broadcast.
        bias: `[N]`, in any of the three dtypes. Autocast leaves it alone.
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu" or None.
        out_dtype: float16, bfloat16 or float32; by default the operands' dtype.
        precision: For products in float32, "strict" or "tf32", whatever `torch.backends` says.
        residual: Of the result's shape, in any of the three dtypes. Autocast leaves it alone.
        config: Limits on which kernel may take the call.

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
    return _MATMUL((a, b, bias, residual), (activation, out_dtype, precision), config)


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    *,
    activation: Activation | str | None = None,
    out_dtype: torch.dtype | str | None = None,
    precision: Precision | str = "strict",
    residual: Tensor | None = None,
    config: Config | None = None,
) -> Tensor:
    """Computes `activation(x @ weight.T + bias) + residual` as `tilewright.linear` does, with gradients.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32.
        weight: `[N, K]`, in the same dtype; or quantised, with no gradient of its own.
        bias: `[N]`, in any of the three dtypes. Autocast leaves it alone.
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu" or None.
        out_dtype: float16, bfloat16 or float32; by default the operands' dtype.
        precision: For products in float32, "strict" or "tf32", whatever `torch.backends` says. With an fp8
            weight, "fp8" quantises `x` too; gradients are then those of the strict product.
        residual: Of the result's shape, in any of the three dtypes. Autocast leaves it alone.
        config: Limits on which kernel may take the call.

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
    return _LINEAR((x, weight, bias, residual), (activation, out_dtype, precision), config)


def gated_linear(
    x: Tensor,
    gate: Tensor | QuantizedWeight,
    up: Tensor | QuantizedWeight,
    *,
    activation: Activation | str | None = "silu",
    precision: str = "strict",
    config: Config | None = None,
) -> Tensor:
    """Computes `activation(x @ gate.T) * (x @ up.T)` as `tilewright.gated_linear` does, with gradients.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32. Autocast converts x, gate and up.
        gate: `[N, K]`, in the same dtype. It may be any view, such as `w[:n]` or `w[::2]`, or quantised.
        up: `[N, K]`, likewise.
        activation: "silu", "gelu" (with erf), "gelu_tanh", "relu" or None.
        precision: "strict"; or with fp8 weights "fp8", which quantises the activations too.
        config: Limits on which kernel may take the call.

    Returns:
        A contiguous tensor `[..., N]`.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call.

    Example:
        >>> x = torch.ones(16, 64, dtype=torch.bfloat16, device=device)
        >>> gate_up = torch.ones(256, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        >>> tilewright.torch.gated_linear(x, *gate_up.chunk(2)).sum().backward()
        >>> gate_up.grad.shape
        torch.Size([256, 64])
    """
    return _GATED_LINEAR((x, gate, up), (activation, precision), config)


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | str = "bfloat16",
    config: Config | None = None,
) -> Tensor:
    """Multiplies scaled fp8 matrices, as `tilewright.scaled_matmul` does. It has no gradient.

    Args:
        a: `[..., K]`, in float8_e4m3fn. Autocast converts nothing.
        b: `[K, N]`, in float8_e4m3fn. The fast kernels need `weight.T` of a weight stored as `[N, K]`.
        scale_a: One element, `[..., 1]` for rows, or `[..., ceil(K/128)]` for blocks.
        scale_b: One element, `[1, N]` for columns, or `[ceil(K/128), ceil(N/128)]` for blocks. Each scale is
            float32, bfloat16, float16 or float8_e8m0fnu.
        bias: `[N]`, in float16, bfloat16 or float32.
        out_dtype: float16, bfloat16 or float32.
        config: Limits on which kernel may take the call.

    Returns:
        `(scale_a * a) @ (scale_b * b) + bias`, as a contiguous tensor `[..., N]`.

    Raises:
        ShapeError: The shapes do not match, or a scale has another dtype.
        UnsupportedError: No kernel in this wheel takes the call, or a backward pass reaches it.

    Example:
        >>> x = torch.ones(16, 128, device=device).to(torch.float8_e4m3fn)
        >>> scale = torch.tensor(0.5, device=device)
        >>> tilewright.torch.scaled_matmul(x, x.T, scale, scale).dtype
        torch.bfloat16
    """
    return _SCALED_MATMUL((a, b, scale_a, scale_b, bias), (out_dtype,), config)


def quantize_fp8(x: Tensor, *, scales: str = "block", config: Config | None = None) -> tuple[Tensor, Tensor]:
    """Rounds `x` to fp8 codes and their scales, as `tilewright.quantize_fp8` does. It has no gradient.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32. Autocast converts nothing.
        scales: "block" for one to each 128 elements along K, or "row" for one to all K.
        config: Limits on which kernel may take the call.

    Returns:
        Contiguous codes, `[..., K]` in float8_e4m3fn, and float32 scales, `[..., ceil(K/128)]` or `[..., 1]`.

    Raises:
        ShapeError: `x` has no axis, or `scales` is invalid.
        UnsupportedError: No kernel in this wheel takes the call, or a backward pass reaches it.

    Example:
        >>> codes, scale = tilewright.torch.quantize_fp8(torch.full((1, 256), 896.0, device=device))
        >>> codes.dtype, scale.tolist()
        (torch.float8_e4m3fn, [[2.0, 2.0]])
    """
    results: tuple[Tensor, Tensor] = _QUANTIZE_FP8((x,), (scales,), config)
    return results


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | Alignment = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    kv_start: Tensor | None = None,
    kv_end: Tensor | None = None,
    return_lse: bool = False,
    config: Config | None = None,
) -> Any:
    """Computes `softmax(scale * q @ k.mT) @ v` as `tilewright.attention` does. It has no gradient.

    Args:
        q: `[..., H, Sq, D]` or `[Sq, D]`, in float16, bfloat16 or float32. Autocast converts q, k and v.
        k: `[..., Hk, Sk, D]`, where Hk divides H.
        v: `[..., Hk, Sk, Dv]`.
        causal: "top_left" as torch's `is_causal`, "bottom_right" for a KV cache, or True if Sq equals Sk.
        scale: Multiplies the scores; by default `1 / sqrt(D)`.
        window: `(left, right)` keys around a query's own; or with a causal mask, its last so many keys.
        softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`, before the mask.
        sinks: `[H]`: one more logit for each head in the softmax's denominator.
        kv_start: int32 `[...]`: each sequence's first valid key.
        kv_end: int32 `[...]`: one past each sequence's last valid key.
        return_lse: Whether to return the natural log of each softmax's denominator too.
        config: Limits on which kernel may take the call.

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
    op = _ATTENTION_WITH_LSE if return_lse else _ATTENTION
    options = (as_flag(str(causal)), scale, hashable(window), softcap)
    return op((q, k, v, sinks, kv_start, kv_end), options, config)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    config: Config | None = None,
) -> Any:
    """Computes attention for packed sequences, as `tilewright.varlen_attention` does. It has no gradient.

    Args:
        q: `[T, H, D]`, in float16, bfloat16 or float32. Autocast converts q, and k and v unless they are fp8.
        k: Packed `[Tk, Hk, D]`, or pages `[P, page_size, Hk, D]`, in q's dtype or float8_e4m3fn.
        v: As k, with a last axis of Dv.
        cu_seqlens_q: int32 `[B + 1]`: where each sequence starts in q, and where the last one ends.
        cu_seqlens_k: The same for packed keys.
        seqlens_k: For pages, int32 `[B]`: how many keys each sequence has.
        page_table: For pages, int32 `[B, max_pages]`: each sequence's pages, in order.
        causal: Whether to mask later keys. A sequence's last query is at its last key.
        scale: Multiplies the scores; by default `1 / sqrt(D)`.
        window: `(left, right)` keys around a query's own; or with a causal mask, its last so many keys.
        softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`, before the mask.
        sinks: `[H]`: one more logit for each head in the softmax's denominator.
        k_scale: float32 `[1]` or `[Hk]`, which multiplies the values stored in k.
        v_scale: The same for v.
        return_lse: Whether to return the natural log of each softmax's denominator too.
        config: Limits on which kernel may take the call.

    Returns:
        A contiguous tensor `[T, H, Dv]`. With `return_lse`, the pair of that and a float32 tensor `[H, T]`.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call, or a backward pass reaches it.

    Example:
        >>> q = torch.ones(16, 4, 64, dtype=torch.bfloat16, device=device)
        >>> starts = torch.tensor([0, 5, 16], dtype=torch.int32, device=device)
        >>> tilewright.torch.varlen_attention(q, q, q, starts, starts, causal=True).shape
        torch.Size([16, 4, 64])
    """
    op = _VARLEN_WITH_LSE if return_lse else _VARLEN
    tensors = (q, k, v, cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table, sinks, k_scale, v_scale)
    return op(tensors, (causal, scale, hashable(window), softcap), config)


def write_kv_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    config: Config | None = None,
) -> None:
    """Stores keys and values in a paged cache, as `tilewright.write_kv_cache` does.

    Args:
        k: `[T, Hk, D]`, in float16, bfloat16 or float32. Autocast converts nothing.
        v: `[T, Hk, Dv]`, or None.
        k_cache: `[P, page_size, Hk, D]`, in any of those dtypes or float8_e4m3fn.
        v_cache: `[P, page_size, Hk, Dv]`, or None.
        slots: `[T]`, in int32 or int64: `page * page_size + offset`. One outside the pool is skipped.
        k_scale: float32 `[1]` or `[Hk]`, by which k is divided as it is stored.
        v_scale: The same for v.
        config: Limits on which kernel may take the call.

    Raises:
        ShapeError: The operands' shapes do not match.
        UnsupportedError: No kernel in this wheel takes the call, or autograd would have to follow it.

    Example:
        >>> k, cache = torch.ones(2, 1, 64, device=device), torch.zeros(4, 16, 1, 64, device=device)
        >>> tilewright.torch.write_kv_cache(k, None, cache, None, torch.tensor([17, -1], device=device))
        >>> cache.sum(dim=(1, 2, 3)).tolist()
        [0.0, 64.0, 0.0, 0.0]
    """
    _WRITE_KV_CACHE((k, v, k_cache, v_cache, slots, k_scale, v_scale), (), config)


def grouped_matmul(
    x: Tensor,
    weights: Tensor | QuantizedWeight,
    expert_ids: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    precision: str = "strict",
    config: Config | None = None,
) -> Tensor:
    """Multiplies each row by its own expert, as `tilewright.grouped_matmul` does. It has no gradient.

    Args:
        x: `[M, K]` or `[M, top_k, K]`, in float16 or bfloat16. Autocast converts x and weights.
        weights: `[E, N, K]`, in the same dtype or quantised.
        expert_ids: `[M]` or `[M, top_k]`, in int32, uint32 or int64. An id outside `[0, E)` gives zeros.
        offsets: In place of `expert_ids`, for sorted rows: int32 `[E]`, where each expert's rows end.
        bias: `[E, N]`, in float16, bfloat16 or float32.
        precision: "strict"; or with fp8 weights "fp8", which quantises the activations too.
        config: Limits on which kernel may take the call.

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
    return _GROUPED_MATMUL((x, weights, expert_ids, offsets, bias), (precision,), config)


def moe(
    x: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    expert_ids: Tensor,
    routing_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    residual: Tensor | None = None,
    precision: str = "strict",
    config: Config | None = None,
) -> Tensor:
    """Computes a layer of gated experts, as `tilewright.moe` does. Only its residual has a gradient.

    Args:
        x: `[M, K]`, in float16 or bfloat16. Autocast converts x, gate_up and down.
        gate_up: `[E, 2I, K]`, with the gate's rows first or `interleaved`.
        down: `[E, K, I]`. Either may be quantised.
        expert_ids: `[M, top_k]`, in int32, uint32 or int64. An id outside `[0, E)` adds nothing.
        routing_weights: `[M, top_k]`, in float16, bfloat16 or float32.
        gate_up_bias: `[E, 2I]`, in any of those three. Autocast leaves both biases alone.
        down_bias: `[E, K]`, added before the routing weight.
        activation: "silu", "gelu_tanh", or gpt-oss's "swiglu_oai": `g * sigmoid(1.702 * g) * (u + 1)`.
        limit: Before the activation, clamps the gate `g` from above and `u` on both sides.
        interleaved: Whether the gate's rows are 0, 2, 4 and so on, as in gpt-oss.
        residual: `[M, K]`, in any of those three, to add to the result.
        precision: "strict"; or with fp8 weights "fp8", which quantises the activations too.
        config: Limits on which kernel may take the call.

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
    tensors = (x, gate_up, down, expert_ids, routing_weights, residual, gate_up_bias, down_bias)
    return _MOE(tensors, (activation, limit, interleaved, precision), config)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Padding | str = 0,
    dilation: int | Sequence[int] = 1,
    activation: Activation | str | None = None,
    config: Config | None = None,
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
        config: Limits on which kernel may take the call.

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
    options = (hashable(stride), hashable(padding), hashable(dilation), activation)
    return _CONV2D((x, weight, bias), options, config)


def _heads_side_by_side(q: Operand, k: Operand, v: Operand) -> list[Result]:
    """With each position's heads next to each other, the next layer's reshape copies nothing."""
    out, lse = ATTENTION.result_rule(q, k, v)
    order = list(range(len(out.shape)))
    order[-3:-1] = reversed(order[-3:-1])
    return [out._replace(order=order), lse]


_BY_POSITION = replace(ATTENTION, result_rule=_heads_side_by_side, public=False)

_ROWS = ("x", "residual")

_MATMUL = TorchOp(
    MATMUL, autocast=2, flops=_flops.products("a"), fold=_batching.matmul, derivative=Product("a", "b")
)
_LINEAR = TorchOp(
    LINEAR,
    autocast=2,
    flops=_flops.products("x"),
    fold=_batching.linear,
    derivative=Product("x", "weight", transposed=True),
    jagged=_ROWS,
)
_GATED_LINEAR = TorchOp(
    GATED_LINEAR,
    autocast=3,
    flops=_flops.products("x", count=2),
    fold=_batching.leading_axes,
    derivative=GatedProduct(),
    appended=("precision",),
    jagged=_ROWS,
)
_DEQUANTIZE = TorchOp(DEQUANTIZE)  # for the gradients of products with quantised weights
_SCALED_MATMUL = TorchOp(SCALED_MATMUL, flops=_flops.products("a"), fold=_batching.scaled_matmul)
_QUANTIZE_FP8 = TorchOp(QUANTIZE_FP8, fold=_batching.leading_axes)
_ATTENTION, _ATTENTION_WITH_LSE = (
    TorchOp(
        _BY_POSITION,
        autocast=3,
        flops=_flops.attention,
        fold=_batching.attention,
        appended=("window_left", "window_right", "softcap"),
        return_lse=lse,
    )
    for lse in (False, True)
)
_VARLEN, _VARLEN_WITH_LSE = (
    TorchOp(VARLEN_ATTENTION, autocast=3, flops=_flops.varlen_attention, return_lse=lse)
    for lse in (False, True)
)
_WRITE_KV_CACHE = TorchOp(WRITE_KV_CACHE)
_GROUPED_MATMUL = TorchOp(
    GROUPED_MATMUL, autocast=2, flops=_flops.products("x"), fold=_batching.tokens, appended=("precision",)
)
_MOE = TorchOp(
    MOE,
    autocast=3,
    flops=_flops.moe,
    fold=_batching.tokens,
    appended=("gate_up_bias", "down_bias", "activation", "limit", "interleaved", "precision"),
)
_CONV2D = TorchOp(CONV2D, autocast=2, flops=_flops.conv2d, fold=_batching.conv2d)
