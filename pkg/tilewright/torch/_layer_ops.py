"""The functions of tilewright.torch that lie between a layer's products: norms, RoPE and routing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.config import Config
from tilewright.ops.rms_norm import RMS_NORM
from tilewright.ops.rope import ROPE
from tilewright.ops.topk_routing import TOPK_ROUTING
from tilewright.torch import _batching
from tilewright.torch._library import TorchOp
from tilewright.torch._schema import Arguments


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    config: Config | None = None,
) -> Tensor:
    """Computes an RMSNorm along the last axis as `tilewright.rms_norm` does, with gradients.

    Args:
        x: `[..., N]`, in float16, bfloat16 or float32. Autocast leaves it alone.
        weight: `[N]`, in any of the three dtypes, or None.
        eps: A number from 0 up.
        weight_offset: Added to the weight in float32. Gemma's is 1.
        config: Limits on which kernel may take the call.

    Returns:
        A contiguous tensor of the shape and dtype of `x`.

    Raises:
        ShapeError: The operands' shapes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call.

    Example:
        >>> x = torch.full((4, 64), 3.0, dtype=torch.bfloat16, device=device)
        >>> weight = torch.ones(64, device=device, requires_grad=True)
        >>> tilewright.torch.rms_norm(x, weight).sum().backward()
        >>> round(weight.grad[0].item(), 3)
        4.0
    """
    return _RMS_NORM((x, weight), (eps, weight_offset), config)


def rope(
    q: Tensor,
    k: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    *,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    v: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    slots: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    config: Config | None = None,
) -> None:
    """Rotates q and k in place, with any norms and cache write, as `tilewright.rope` does.

    Args:
        q: `[T, H, D]`, in float16, bfloat16 or float32.
        k: `[T, Hk, D]`, likewise.
        cos_sin: `[positions, R]`: R/2 cosines, then R/2 sines.
        positions: int32 or int64 `[T]`. A token whose position is outside the table is not rotated.
        interleaved: Whether neighbours turn together. By default channel i turns with i + R/2.
        q_norm: `[D]`: the weight of an RMSNorm of each head of q, before the rotation.
        k_norm: The same for k.
        eps: Of both norms.
        v: `[T, Hk, Dv]`, which is only copied to `v_cache`.
        k_cache: A pool of pages `[P, page_size, Hk, D]`, which gets the new k.
        v_cache: The same for v, or None with it.
        slots: int32 or int64 `[T]`, given with `k_cache`. A slot outside the pool is skipped.
        k_scale: float32 `[1]` or `[Hk]`. The cache gets `k / k_scale`.
        v_scale: The same for v.
        config: Limits on which kernel may take the call.

    Raises:
        ShapeError: The operands' shapes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call, or autograd would have to follow it.

    Example:
        >>> q, k = (torch.ones(1, heads, 2, device=device) for heads in (2, 1))
        >>> quarter_turn = torch.tensor([[0.0, 1.0]], device=device)
        >>> tilewright.torch.rope(q, k, quarter_turn, torch.tensor([0], device=device))
        >>> k.tolist()
        [[[-1.0, 1.0]]]
    """
    operands = (q, k, cos_sin, positions, q_norm, k_norm, v, k_cache, v_cache, slots, k_scale, v_scale)
    _ROPE(operands, (interleaved, eps), config)


def topk_routing(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    config: Config | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses experts and their weights, as `tilewright.topk_routing` does. It has no gradient.

    Args:
        logits: `[T, E]`, in float16, bfloat16 or float32.
        top_k: How many experts each token gets.
        score: "softmax" or "sigmoid".
        normalize: Whether the chosen scores are divided by their sum.
        bias: `[E]`. It steers the choice, and is no part of the weights.
        groups: Into how many equal runs the experts fall.
        top_groups: From how many of the best groups the experts are chosen.
        scale: Multiplies the weights last.
        config: Limits on which kernel may take the call.

    Returns:
        int32 ids and float32 weights, both `[T, top_k]`, with the best expert first.

    Raises:
        ShapeError: The operands' shapes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes the call, or a backward pass reaches it.

    Example:
        >>> ids, weights = tilewright.torch.topk_routing(torch.arange(8.0, device=device)[None], 2)
        >>> ids.tolist()
        [[7, 6]]
    """
    options = (top_k, score, normalize, groups, top_groups, scale)
    results: tuple[Tensor, Tensor] = _TOPK_ROUTING((logits, bias), options, config)
    return results


class _NormDerivative:
    """In float32, by torch's elementwise ops. It keeps only the operands, and normalises x again."""

    def saved(self, call: Arguments, result: Tensor) -> dict[str, Tensor | None]:
        return {name: call[name] for name in ("x", "weight")}

    def gradients(self, call: Arguments, needs: list[str], *incoming: Tensor) -> dict[str, Tensor]:
        gradient, found = incoming[0].float(), {}
        unit, factor, gains = self._parts(call)
        if "x" in needs:
            found["x"] = self._through_norm(gradient * gains, unit, factor)
        if "weight" in needs:
            found["weight"] = (gradient * unit).sum_to_size(call["weight"].shape)
        return found

    def tangent(self, call: Arguments, tangents: dict[str, Tensor]) -> Tensor:
        (unit, factor, gains), terms = self._parts(call), []
        if "x" in tangents:
            terms.append(self._through_norm(tangents["x"].float(), unit, factor) * gains)
        if "weight" in tangents:
            terms.append(unit * tangents["weight"].float())
        return sum(terms[1:], terms[0])

    @staticmethod
    def _parts(call: Arguments) -> tuple[Tensor, Tensor, Any]:
        x, weight = call["x"].float(), call["weight"]
        factor = torch.rsqrt(x.square().mean(-1, keepdim=True) + call["eps"])
        return x * factor, factor, 1.0 if weight is None else weight.float() + call["weight_offset"]

    @staticmethod
    def _through_norm(change: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
        """The Jacobian is symmetric, so this serves both directions."""
        return factor * (change - unit * (change * unit).mean(-1, keepdim=True))


def _joined_tokens(batch: _batching.Batch) -> Any:
    if batch.mapped != {"logits"} or batch.rank("logits") != 2:
        return None
    logits = batch.call["logits"]
    return tuple(x.unflatten(0, logits.shape[:2]) for x in batch.run({"logits": logits.flatten(0, 1)}))


# Like torch's own norms and elementwise ops, these count no FLOPs.
_RMS_NORM = TorchOp(RMS_NORM, fold=_batching.leading_axes, derivative=_NormDerivative(), jagged=("x",))
_ROPE = TorchOp(ROPE)
_TOPK_ROUTING = TorchOp(TOPK_ROUTING, fold=_joined_tokens)
