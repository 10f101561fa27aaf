"""Tilewright's ops as PyTorch's own, and `patch`, which puts a model on them."""

from tilewright.torch._layer_ops import rms_norm, rope, topk_routing
from tilewright.torch._ops import (
    attention,
    conv2d,
    gated_linear,
    grouped_matmul,
    linear,
    matmul,
    moe,
    quantize_fp8,
    scaled_matmul,
    varlen_attention,
    write_kv_cache,
)
from tilewright.torch._patch import patch, unpatch

__all__ = [
    "attention",
    "conv2d",
    "gated_linear",
    "grouped_matmul",
    "linear",
    "matmul",
    "moe",
    "patch",
    "quantize_fp8",
    "rms_norm",
    "rope",
    "scaled_matmul",
    "topk_routing",
    "unpatch",
    "varlen_attention",
    "write_kv_cache",
]
