"""The layer of decoder.c in Python calls. It saves the arrays, and the result for each token count."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import tests.support.cubins  # noqa: F401  (so that kernels are compiled in this process)
import tilewright as tw

random = np.random.default_rng(0)


def saved(name, values, dtype):
    values = np.asarray(values).astype(dtype)
    values.tofile(name)
    return tw.asarray(values)


def normal(name, *shape, scale=1 / 16):
    return saved(name, scale * random.standard_normal(shape), ml_dtypes.bfloat16)


gain, qkv_weight = normal("gain", 256, scale=1), normal("qkv", 512, 256)
project, router = normal("project", 256, 256), normal("router", 8, 256)
gate_up, down = normal("gate_up", 8, 256, 256), normal("down", 8, 256, 128)
gate, up = normal("gate", 256, 256), normal("up", 256, 256)
packed = tw.QuantizedWeight.quantize(normal("packed", 256, 256), "int4")
Path("packed").write_bytes(packed.tobytes())
Path("packing").write_text(packed.packing)
angles = np.arange(128)[:, None] * 0.8 ** np.arange(32)
cos_sin = saved("cos_sin", np.hstack([np.cos(angles), np.sin(angles)]), "float32")
pages = random.permutation(8).reshape(2, 4)
table = saved("table", pages, "int32")
caches = [normal(name, 8, 16, 2, 64, scale=1).numpy() for name in ("keys", "values")]

for tokens in map(int, sys.argv[1:]):
    # One sequence decodes its 50th token, and the other has the rest after 9 that are cached.
    places = np.array([49, *range(9, 8 + tokens)])
    positions = saved(f"positions.{tokens}", places, "int64")
    slots = saved(f"slots.{tokens}", pages[np.sign(range(tokens)), places // 16] * 16 + places % 16, "int64")
    starts = saved(f"starts.{tokens}", [0, 1, tokens], "int32")
    lengths = saved(f"lengths.{tokens}", [50, 8 + tokens], "int32")
    x, (keys, values) = normal(f"x.{tokens}", tokens, 256, scale=1), map(tw.asarray, caches)

    qkv = tw.linear(tw.rms_norm(x, gain, eps=1e-5), qkv_weight).reshape(tokens, 8, 64)
    q, k, v = qkv[:, :4], qkv[:, 4:6], qkv[:, 6:]
    tw.rope(q, k, cos_sin, positions, v=v, k_cache=keys, v_cache=values, slots=slots)
    attended = tw.varlen_attention(
        q, keys, values, starts, seqlens_k=lengths, page_table=table, causal=True, scale=0.1
    )
    tw.linear(attended.reshape(tokens, 256), project, residual=x, out=x)
    h = tw.rms_norm(x, gain, eps=1e-5)
    mixed = tw.moe(h, gate_up, down, *tw.topk_routing(tw.linear(h, router), 2))
    tw.linear(tw.gated_linear(h, gate, up), packed, residual=x, out=x)
    tw.add(x, mixed).numpy().tofile(f"expected.{tokens}")
