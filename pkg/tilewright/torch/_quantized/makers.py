"""Knows each maker's quantised modules by what they hold. It imports none of those packages."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tilewright.errors import UnsupportedError
from tilewright.ops.quantized_weight.checkpoints import FP8_BLOCK
from tilewright.torch._quantized import formats
from tilewright.torch._quantized.formats import Format
from tilewright.torch._takeover import own_class

FP8_LINEAR = "transformers.integrations.finegrained_fp8.FP8Linear"
FP8_EXPERTS = "transformers.integrations.finegrained_fp8.FP8Experts"
COMPRESSED_FP8_LINEAR = "transformers.integrations.compressed_tensors.CompressedTensorsFP8Linear"
MXFP4_EXPERTS = "transformers.integrations.mxfp4.Mxfp4GptOssExperts"
MXFP4_MLP = "transformers.integrations.mxfp4.Mxfp4GptOssMLP"

# What the kernels of ExLlama, Marlin, Machete and torch leave on a layer whose bits they have rearranged.
_MARKS_OF_REPACKING = ("q_handle", "q4", "workspace", "input_perm", "scales_and_zeros")
# Steps that gptqmodel can add to a layer's product.
_EXTRA_STEPS = ("adapter", "online_full_had", "online_partial_had")


def class_name(module: nn.Module) -> str:
    return f"{own_class(module).__module__}.{own_class(module).__qualname__}"


def has_compressed_weights(module: nn.Module) -> bool:
    """Whether compressed-tensors will decompress it before the model's first forward pass."""
    scheme = getattr(module, "quantization_scheme", None)
    is_compressed = getattr(module, "quantization_status", None) == "compressed"
    return is_compressed and getattr(scheme, "weights", None) is not None


def formats_of(module: Any) -> dict[str, Format]:
    """For each of its weights, if it is a quantised layer. Raises if it is one that we cannot take."""
    kind = class_name(module)
    if has_compressed_weights(module):
        return {"weight": _compressed(module)}
    if kind == COMPRESSED_FP8_LINEAR:
        return {"weight": formats.Fp8ByColumns("weight", "weight_scale")}
    if kind == FP8_LINEAR:
        return {"weight": _fine_grained(module, "weight")}
    if kind == FP8_EXPERTS:
        keys = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        return {key: _fine_grained(module, key) for key in keys}
    if kind == MXFP4_EXPERTS:
        return {key: formats.Mxfp4(f"{key}_blocks", f"{key}_scales") for key in ("gate_up_proj", "down_proj")}
    if all(name in module._buffers or name in module._parameters for name in ("qweight", "qzeros", "scales")):
        return {"weight": _awq_or_gptq(module)}
    return {}


def _compressed(module: Any) -> Format:
    weights = module.quantization_scheme.weights
    kind, bits = getattr(weights.type, "value", weights.type), weights.num_bits
    if own_class(module) is not nn.Linear:
        raise UnsupportedError(f"it is a quantised {type(module).__name__}, not an nn.Linear")
    if (g_idx := getattr(module, "weight_g_idx", None)) is not None and (g_idx.diff() < 0).any():
        raise UnsupportedError("its weight_g_idx has the groups out of order")
    zeros = None if weights.symmetric else "weight_zero_point"
    if (kind, bits) == ("int", 4) and hasattr(module, "weight_packed"):
        return formats.CompressedInt4("weight_packed", "weight_scale", zeros)
    if (kind, bits, zeros) == ("float", 4, None):
        if hasattr(module, "weight_global_scale"):
            return formats.CompressedNvfp4("weight_packed", "weight_scale", other="weight_global_scale")
        return formats.Mxfp4("weight_packed", "weight_scale")
    if (kind, bits, zeros) == ("float", 8, None):
        _require_blocks(weights.block_structure or (weights.group_size and (1, weights.group_size)))
        return formats.Fp8("weight", "weight_scale")
    raise UnsupportedError(
        f"its weights are {'asymmetric ' * bool(zeros)}{kind}{bits}, and our kernels take packed int4, "
        "MXFP4, NVFP4 and fp8"
    )


def _fine_grained(module: Any, key: str) -> Format:
    names = key, f"{key}_scale_inv"
    if getattr(module, key).dtype == torch.int8:
        return formats.Mxfp4(*names)
    _require_blocks(module.block_size)
    is_whole_stack = module.block_size is None and key != "weight"
    return (formats.Fp8ByProjections if is_whole_stack else formats.Fp8)(*names)


def _require_blocks(block: Any) -> None:
    if block and tuple(block) not in ((FP8_BLOCK, FP8_BLOCK), (1, FP8_BLOCK), (1, -1)):
        raise UnsupportedError(f"its fp8 blocks are {block[0]}x{block[1]}, and ours are 128x128 or 1x128")


def _awq_or_gptq(module: Any) -> Format:
    kind, bits = type(module).__name__, _first(module, "bits", "w_bit")
    n, k = shape_of(module)
    if bits != 4:
        raise UnsupportedError(f"its codes have {bits} bits, and our int4 kernels take 4")
    is_gptq = getattr(module, "g_idx", None) is not None
    shape = n and k and ((k // 8, n) if is_gptq else (k, n // 8))
    is_marked = any(getattr(module, mark, None) is not None for mark in _MARKS_OF_REPACKING)
    if is_marked or module.qweight.shape != shape:
        raise UnsupportedError(
            f"{kind} has rearranged its weights for a kernel of its own: load the model with "
            'GPTQConfig(4, backend="gptq_torch") or AwqConfig(backend="torch_awq")'
        )
    extras = [step for step in _EXTRA_STEPS if getattr(module, step, None)]
    extras += sorted({*module.state_dict()} - {"qweight", "qzeros", "scales", "g_idx", "bias"})
    if extras or "Embedding" in kind:
        raise UnsupportedError(f"{kind} is no plain linear layer{(extras and f': it has {extras[0]}') or ''}")
    if not is_gptq:
        return formats.Awq("qweight", "scales", "qzeros")
    # gptqmodel notes that it has converted version 1's zeros, but not that a checkpoint was of version 2.
    v2 = getattr(module, "REQUIRES_FORMAT_V2", False) or getattr(module, "_qzeros_format", 1) == 2
    return formats.Gptq("qweight", "scales", "qzeros", "g_idx", v2)


def shape_of(linear: nn.Module) -> tuple[Any, Any]:
    return _first(linear, "out_features", "outfeatures"), _first(linear, "in_features", "infeatures")


def _first(module: nn.Module, *names: str) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)
