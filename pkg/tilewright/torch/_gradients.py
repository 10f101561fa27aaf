"""The gradients of matmul and linear. Each product in them is our op again, so they have gradients too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class ProductGradient:
    """Of activation(a @ b + bias). linear's second argument is b's transpose."""

    def __init__(self, transposes_b: bool) -> None:
        self._transposes_b = transposes_b

    def save(self, ctx: Any, arguments: tuple[Any, ...], result: Tensor) -> None:
        a, b, bias, ctx.activation, _, ctx.precision = arguments
        ctx.save_for_backward(a, b, bias, result if ctx.activation == "relu" else None)

    def backward(self, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, stored_b, bias, result = ctx.saved_tensors
        b = stored_b.mT if self._transposes_b else stored_b
        needs_a, needs_b, needs_bias = ctx.needs_input_grad[:3]

        if ctx.activation == "relu":
            gradient = torch.ops.aten.threshold_backward(gradient, result, 0)
        elif ctx.activation:
            # The fused kernel never stored what went into its activation.
            sums = _matmul(a, b, bias, torch.float32, ctx.precision)
            gradient = _through_activation(gradient.float(), sums, ctx.activation)

        # A vector is one row of a, or one column of b.
        left, right = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b
        gradient = gradient.unsqueeze(-1) if b.dim() == 1 else gradient
        gradient = gradient.unsqueeze(-2) if a.dim() == 1 else gradient

        of_a = of_b = of_bias = None
        if needs_bias:
            of_bias = gradient.flatten(0, -2).sum(0, dtype=torch.float32).to(bias.dtype)
        # The gradient of a sum has strides of 0, which no fast kernel takes.
        gradient = gradient.to(a.dtype).contiguous()
        if needs_a:
            of_a = _product_like(left, gradient, right.mT, ctx.precision).reshape(a.shape)
        if needs_b:
            of_b = _product_like(right, left.mT, gradient, ctx.precision).reshape(b.shape)
            of_b = of_b.mT if self._transposes_b else of_b
        return of_a, of_b, of_bias, None, None, None


def _through_activation(gradient: Tensor, sums: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        gate = sums.sigmoid()
        return gradient * gate * (1 + sums * (1 - gate))
    return torch.ops.aten.gelu_backward(
        gradient, sums, approximate="none" if activation == "gelu" else "tanh"
    )


def _product_like(operand: Tensor, x: Tensor, y: Tensor, precision: str) -> Tensor:
    """x @ y, summed in float32 over the batch axes along which `operand` was broadcast."""
    if operand.dim() == 2:
        # Those axes join the inner one, and so no product is stored for each batch.
        x, y = x.mT.flatten(0, -2).mT, y.flatten(0, -2)
        # In the operand's own layout, so that autograd need not copy a weight's gradient.
        if operand.stride(0) < operand.stride(1):
            return _matmul(y.mT, x.mT, None, None, precision).mT
    if torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]) == operand.shape[:-2]:
        return _matmul(x, y, None, None, precision)
    return _matmul(x, y, None, torch.float32, precision).sum_to_size(operand.shape).to(operand.dtype)


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype | None, precision: str) -> Tensor:
    return torch.ops.tilewright.matmul.default(a, b, bias, None, dtype, precision)
