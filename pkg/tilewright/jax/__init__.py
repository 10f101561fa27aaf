"""Tilewright's ops as XLA FFI calls, which work under `jax.jit` and `jax.vmap`."""

import tilewright as tw
from tilewright.jax._ops import device_put, function_for

attention = function_for(tw.attention)
conv2d = function_for(tw.conv2d)
gated_linear = function_for(tw.gated_linear)
grouped_matmul = function_for(tw.grouped_matmul)
linear = function_for(tw.linear)
matmul = function_for(tw.matmul)
moe = function_for(tw.moe)
quantize_fp8 = function_for(tw.quantize_fp8)
rms_norm = function_for(tw.rms_norm)
rope = function_for(tw.rope)
scaled_matmul = function_for(tw.scaled_matmul)
topk_routing = function_for(tw.topk_routing)
varlen_attention = function_for(tw.varlen_attention)
write_kv_cache = function_for(tw.write_kv_cache)

__all__ = [
    "attention",
    "conv2d",
    "device_put",
    "gated_linear",
    "grouped_matmul",
    "linear",
    "matmul",
    "moe",
    "quantize_fp8",
    "rms_norm",
    "rope",
    "scaled_matmul",
    "topk_routing",
    "varlen_attention",
    "write_kv_cache",
]
