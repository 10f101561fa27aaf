"""What transformers' quantised experts become."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import mxfp4
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from tilewright.core.quantized import Quantized
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.torch._layers import config_of, needs_gradient
from tilewright.torch._ops import linear
from tilewright.torch._quantized.layers import Packed, QuantizedModule
from tilewright.torch._takeover import Mixin
from tilewright.torch._transformers import biases_of, run_experts

GPT_OSS_STACKS = ("gate_up_proj", "down_proj")


class QuantizedExperts(QuantizedModule):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up = self.quantized("gate_up_proj" if self.has_gate else "up_proj")
        operands = hidden_states, up, self.quantized("down_proj"), top_k_index, top_k_weights
        if needs_gradient(hidden_states, top_k_weights, *biases_of(self)):
            return self._one_by_one(*operands)
        return run_experts(self, *operands)

    def _one_by_one(
        self, x: Tensor, up: QuantizedWeight, down: QuantizedWeight, ids: Tensor, weights: Tensor
    ) -> Tensor:
        """moe has no gradient, but linear has."""
        total, (up_bias, down_bias) = torch.zeros_like(x, dtype=torch.float32), biases_of(self)
        for expert in ids[(ids >= 0) & (ids < up.shape[0])].unique().tolist():
            tokens, choices = torch.where(ids == expert)
            inner = linear(x[tokens], *_of_expert(up, up_bias, expert), config=config_of(self))
            inner = self._apply_gate(inner) if self.has_gate else self.act_fn(inner)
            product = linear(inner, *_of_expert(down, down_bias, expert), config=config_of(self))
            total.index_add_(0, tokens, product * weights[tokens, choices, None].float())
        return total.to(x.dtype)


def _of_expert(stack: QuantizedWeight, bias: Tensor | None, index: int) -> tuple[QuantizedWeight, Any]:
    kind = stack._dtype
    packing = Quantized.of(kind.format, kind.shape[1:], kind.group_size, kind.scale_dtype, *kind.flags)
    weight = QuantizedWeight._over(stack._data[index : index + 1], packing)
    return weight, None if bias is None else bias[index]


class Mxfp4Experts(QuantizedExperts):
    """transformers holds these as objects of triton_kernels, in a layout that depends on the GPU."""

    has_gate = has_bias = True
    _apply_gate = GptOssExperts._apply_gate

    @staticmethod
    def unswizzled(module: nn.Module) -> dict[str, Tensor]:
        reverse, tensors = mxfp4.Mxfp4ReverseDeserialize(None), dict[str, Tensor]()
        for key in GPT_OSS_STACKS:
            tensors |= reverse.convert({}, model=module, full_layer_name=f"{key}_blocks")
        return tensors

    @classmethod
    def adopt(cls, module: nn.Module, packed: Packed) -> None:
        for key in GPT_OSS_STACKS:
            delattr(module, key)
            delattr(module, f"{key}_precision_config")
        super().adopt(module, packed)

    def give_back(self) -> None:
        super().give_back()
        for key in GPT_OSS_STACKS:
            blocks, scales = (self._buffers.pop(f"{key}_{part}") for part in ("blocks", "scales"))
            mxfp4.swizzle_mxfp4_convertops(blocks, scales, self, key, blocks.device, mxfp4.triton_kernels_hub)

    def _as_triton(self, key: str, part: str) -> SimpleNamespace:
        """As much of such an object as save_pretrained reads."""
        layout = SimpleNamespace(unswizzle_data=lambda name: self.own_tensors(key)[name].flatten(2).mT)
        return SimpleNamespace(storage=SimpleNamespace(layout=layout, data=f"{key}_{part}"))

    gate_up_proj = property(lambda self: self._as_triton("gate_up_proj", "blocks"))
    down_proj = property(lambda self: self._as_triton("down_proj", "blocks"))
    gate_up_proj_precision_config = property(
        lambda self: SimpleNamespace(weight_scale=self._as_triton("gate_up_proj", "scales"))
    )
    down_proj_precision_config = property(
        lambda self: SimpleNamespace(weight_scale=self._as_triton("down_proj", "scales"))
    )


class Mxfp4Mlp(Mixin):
    """Its own forward goes around both its modules, to the routing and the products of triton_kernels."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        logits, weights, ids = self.router(tokens)
        return self.experts(tokens, ids, weights).view(hidden_states.shape), logits
