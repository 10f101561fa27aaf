"""flash-attn, FlashInfer and DeepGEMM need a GPU. These have their arguments and meanings, on the CPU."""

import itertools
import sys
from types import SimpleNamespace

import torch


def attend(q, k, v, causal, before, sinks=None):
    """Of [tokens, heads, channels]. The mask is aligned to the bottom right."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[2] ** 0.5
    distance = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    scores[:, ((distance < 0) & causal) | ((distance > before) & (before >= 0))] = -torch.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(k)], v).to(q.dtype)


def flash_attn_2(q, k, v, *, causal=False, window_size=(-1, -1)):
    return flash_attn_4(q, k, v, causal=causal, window_size=window_size)[0]


def flash_attn_3(q, k, v, *, causal=False, window_size=(-1, -1), num_splits=1):
    return flash_attn_2(q, k, v, causal=causal, window_size=window_size)


def flash_attn_4(q, k, v, *, causal=False, window_size=(None, None), learnable_sink=None):
    before = -1 if window_size[0] is None else window_size[0]
    return torch.stack(
        [attend(*one, causal, before, learnable_sink) for one in zip(q, k, v, strict=True)]
    ), None


def spans(boundaries):
    assert boundaries.dtype == torch.int32
    return [slice(*pair) for pair in itertools.pairwise(boundaries)]


class Prefill:
    def __init__(self, float_workspace_buffer, kv_layout):
        assert kv_layout == "NHD"

    def plan(
        self, queries, keys, heads, kv_heads, head_dim, *, causal, window_left, q_data_type, kv_data_type
    ):
        self.spans, self.mask = list(zip(spans(queries), spans(keys), strict=True)), (causal, window_left)

    def run(self, q, k, v, *, enable_pdl):
        return torch.cat([attend(q[rows], k[keys], v[keys], *self.mask) for rows, keys in self.spans])


class Decode:
    def __init__(self, float_workspace_buffer, kv_layout, *, use_tensor_cores):
        assert kv_layout == "NHD"

    def plan(self, indptr, indices, last_page_len, heads, kv_heads, head_dim, page_size, **options):
        self.sequences = [
            (indices[span], last) for span, last in zip(spans(indptr), last_page_len, strict=True)
        ]
        self.page_size, self.before = page_size, options["window_left"]

    def run(self, q, paged_kv_cache, *, enable_pdl):
        results = []
        for query, (pages, last) in zip(q, self.sequences, strict=True):
            length = (len(pages) - 1) * self.page_size + last
            k, v = (cache[pages].flatten(0, 1)[:length] for cache in paged_kv_cache)
            results.append(attend(query[None], k, v, False, self.before))
        return torch.cat(results)


def and_mul(activation):
    def kernel(input, out=None, enable_pdl=None):
        gates, ups = input.double().chunk(2, -1)
        return out.copy_(activation(gates) * ups)

    return kernel


def bf16_gemm_nt(a, b, d):
    d.copy_(a.double() @ b.double().T)


def fp8_gemm_nt(a, b, d):
    (a, scale_a), (b, scale_b) = a, b
    scale_a, scale_b = (x.repeat_interleave(128, 1)[:, : a.shape[1]] for x in (scale_a, scale_b))
    bf16_gemm_nt(a.double() * scale_a, b.double() * scale_b.repeat_interleave(128, 0)[: len(b)], d)


def install():
    modules = {
        "flash_attn.flash_attn_interface": {"flash_attn_func": flash_attn_2},
        "flash_attn_interface": {"flash_attn_func": flash_attn_3},
        "flash_attn.cute": {"flash_attn_func": flash_attn_4},
        "flashinfer": {
            "BatchPrefillWithRaggedKVCacheWrapper": Prefill,
            "BatchDecodeWithPagedKVCacheWrapper": Decode,
            "silu_and_mul": and_mul(torch.nn.functional.silu),
            "gelu_tanh_and_mul": and_mul(lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        },
        "deep_gemm": {
            "bf16_gemm_nt": bf16_gemm_nt,
            "fp8_gemm_nt": fp8_gemm_nt,
            "get_mn_major_tma_aligned_tensor": lambda x: x.T.contiguous().T,
        },
    }
    sys.modules.update({name: SimpleNamespace(__spec__=None, **names) for name, names in modules.items()})
    torch.cuda.get_device_capability = lambda: (9, 0)
