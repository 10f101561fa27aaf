"""The derivatives of the dense products. Each product in them is our op again, so any order works."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tilewright.config import Config
from tilewright.torch._schema import Arguments, decode_config, encode_config

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda sums: sums,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class Product:
    """Of activation(a @ b + bias), under the op's own names for a and b. linear is given b's transpose."""

    def __init__(self, a: str, b: str, transposed: bool = False) -> None:
        self._a, self._b = a, b
        self._orient: Callable[[Tensor], Tensor] = _transposed if transposed else (lambda b: b)

    def saved(self, call: Arguments, result: Tensor) -> dict[str, Tensor | None]:
        # ReLU's result shows where it cut, unless a residual hides that or a narrower dtype rounds it to 0.
        shows_cut = call.get("residual") is None and result.dtype in (call[self._a].dtype, torch.float32)
        kept = result if call["activation"] == "relu" and shows_cut else None
        return {name: call[name] for name in (self._a, self._b, "bias")} | {"result": kept}

    def gradients(self, call: Arguments, needs: list[str], *incoming: Tensor) -> dict[str, Tensor]:
        (gradient,), a, b = incoming, call[self._a], self._orient(call[self._b])
        # A gradient in another dtype may lie outside float16's range, though its products do not.
        is_wider = a.dtype == torch.float16 and gradient.dtype != torch.float16
        products = _Products(call, torch.float32 if is_wider else a.dtype)
        gradient = self._through_activation(call, gradient)

        # A vector is one row of a, or one column of b.
        left, right = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b
        gradient = gradient.unsqueeze(-1) if b.dim() == 1 else gradient
        gradient = gradient.unsqueeze(-2) if a.dim() == 1 else gradient

        found = {}
        if "bias" in needs:
            found["bias"] = _rows(gradient).sum(0, dtype=torch.float32)
        gradient = products.as_operand(gradient)
        if self._a in needs:
            found[self._a] = products.like(left, gradient, right.mT).reshape(a.shape)
        if self._b in needs:
            found[self._b] = self._orient(products.like(right, left.mT, gradient).reshape(b.shape))
        return found

    def tangent(self, call: Arguments, tangents: dict[str, Tensor]) -> Tensor:
        a, b = call[self._a], self._orient(call[self._b])
        products, terms = _Products(call, a.dtype), []
        if self._a in tangents:
            terms.append(products.sums(tangents[self._a], b))
        if self._b in tangents:
            terms.append(products.sums(a, self._orient(tangents[self._b])))
        if "bias" in tangents:
            terms.append(tangents["bias"].float().reshape(b.shape[1:][-1:]))
        return self._through_activation(call, sum(terms[1:], terms[0]))

    def _through_activation(self, call: Arguments, change: Tensor) -> Tensor:
        if not call["activation"]:
            return change
        sums = call["result"]
        if sums is None:
            # The fused kernel never stored what went into its activation.
            a, b = call[self._a], self._orient(call[self._b])
            sums = _Products(call, a.dtype).sums(a, b, call["bias"])
        return _times_slope(change, sums, call["activation"])


class GatedProduct:
    """Of activation(x @ gate.T) * (x @ up.T). The fused kernel stored neither product."""

    def saved(self, call: Arguments, result: Tensor) -> dict[str, Tensor | None]:
        return {name: call[name] for name in ("x", "gate", "up")}

    def gradients(self, call: Arguments, needs: list[str], *incoming: Tensor) -> dict[str, Tensor]:
        x, products = call["x"], _Products(call, call["x"].dtype)
        rows, gradient = map(_rows, (x, *incoming))
        of_sums = self._through_gate(call, rows, {"gate": gradient, "up": gradient})
        of_sums = {name: products.as_operand(one) for name, one in of_sums.items()}
        found = {
            name: products.like(call[name], _transposed(of_sums[name]), rows)
            for name in of_sums
            if name in needs
        }
        if "x" in needs:
            through_gate, through_up = (products.sums(of_sums[name], call[name]) for name in of_sums)
            found["x"] = (through_gate + through_up).reshape(x.shape)
        return found

    def tangent(self, call: Arguments, tangents: dict[str, Tensor]) -> Tensor:
        x, products, changes = call["x"], _Products(call, call["x"].dtype), {}
        for name in ("gate", "up"):
            pairs = ((tangents.get("x"), call[name]), (x, tangents.get(name)))
            if terms := [products.sums(a, b.mT) for a, b in pairs if a is not None and b is not None]:
                changes[name] = sum(terms[1:], terms[0])
        first, *others = self._through_gate(call, x, changes).values()
        return sum(others, first)

    def _through_gate(self, call: Arguments, x: Tensor, changes: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each of them, times the result's derivative in that weight's product."""
        products, activation = _Products(call, x.dtype), call["activation"]
        gate, found = products.sums(x, call["gate"].mT), {}
        if "gate" in changes:
            found["gate"] = _times_slope(changes["gate"] * products.sums(x, call["up"].mT), gate, activation)
        if "up" in changes:
            found["up"] = changes["up"] * _ACTIVATIONS[activation](gate)
        return found


# The older vmap behind autograd.grad(is_grads_batched=True) has no rule for flatten or mT.
def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def _times_slope(change: Tensor, sums: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return change
    if activation == "relu":
        return torch.where(sums <= 0, 0, change)
    if activation == "silu":
        gate = sums.sigmoid()
        return change * gate * (1 + sums * (1 - gate))
    approximate = "none" if activation == "gelu" else "tanh"
    return torch.ops.aten.gelu_backward(change.float().expand_as(sums), sums, approximate=approximate)


class _Products:
    """Multiplies in one dtype, with a call's precision and batch invariance.

    The rest of its config stays behind: a tile that was chosen for the call may not exist for its transposes.
    """

    def __init__(self, call: Arguments, dtype: torch.dtype) -> None:
        config = decode_config(call["config"])
        # The rounding of x to fp8 has no slope, so it is passed over.
        self._dtype, self._precision = dtype, "tf32" if call.get("precision") == "tf32" else "strict"
        self._config = encode_config(config and Config(batch_invariant=config.batch_invariant))

    def as_operand(self, gradient: Tensor) -> Tensor:
        """The gradient of a sum has strides of 0, which no fast kernel takes."""
        return gradient.to(self._dtype).contiguous()

    def sums(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._matmul(a, b, bias, torch.float32)

    def like(self, operand: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """x @ y, summed in float32 over the batch axes along which `operand` was broadcast."""
        if operand.dim() == 2:
            # Those axes join the inner one, and so no product is stored for each batch.
            x, y = _transposed(_rows(_transposed(x))), _rows(y)
            # In the operand's own layout, so that autograd need not copy a weight's gradient.
            if operand.stride(0) < operand.stride(1):
                return _transposed(self._matmul(_transposed(y), _transposed(x), None, operand.dtype))
        if torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]) == operand.shape[:-2]:
            return self._matmul(x, y, None, operand.dtype)
        return self.sums(x, y).sum_to_size(operand.shape)

    def _matmul(self, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        a, b = a.to(self._dtype), b.to(self._dtype)
        return torch.ops.tilewright.matmul.default(
            a, b, bias, None, dtype, self._precision, config=self._config
        )
