"""flash-attn, FlashInfer and DeepGEMM need a GPU. These have their arguments and meanings, on the CPU."""

import itertools
import sys
from types import SimpleNamespace

import torch


def attend(q, k, v, causal, before, sinks=None, after=-1, softcap=0, scale=None):
    """Of [tokens, heads, channels]. The mask is aligned to the bottom right."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (scale or q.shape[2] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    distance = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    after = 0 if causal else after
    scores[:, ((distance < -after) & (after >= 0)) | ((distance > before) & (before >= 0))] = -torch.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(k)], v).to(q.dtype)


def flash_attn_2(q, k, v, *, causal=False, window_size=(-1, -1), softcap=0):
    return flash_attn_4(q, k, v, causal=causal, window_size=window_size, softcap=softcap)[0]


def flash_attn_3(q, k, v, *, num_splits=1, **options):
    return flash_attn_2(q, k, v, **options)


def flash_attn_4(q, k, v, *, causal=False, window_size=(None, None), softcap=0, learnable_sink=None):
    before, after = (-1 if side is None else side for side in window_size)
    each = (attend(*one, causal, before, learnable_sink, after, softcap) for one in zip(q, k, v, strict=True))
    return torch.stack(list(each)), None


def over_pages(q, k, v, starts, pages, lengths, causal, **options):
    results = []
    for rows, own, length in zip(spans(starts), pages, lengths, strict=True):
        keys, values = (cache.float()[own].flatten(0, 1)[:length] for cache in (k, v))
        results.append(attend(q[rows], keys, values, causal, -1, **options))
    return torch.cat(results)


def varlen_2(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, block_table=None):
    assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= cu_seqlens_k.diff().max()
    if block_table is not None:
        return over_pages(q, k, v, cu_seqlens_q, block_table, cu_seqlens_k.diff(), causal)
    pairs = zip(spans(cu_seqlens_q), spans(cu_seqlens_k), strict=True)
    return torch.cat([attend(q[rows], k[keys], v[keys], causal, -1) for rows, keys in pairs])


def varlen_3(q, k, v, *, num_splits, **options):
    return varlen_2(q, k, v, **options)


def with_kvcache_3(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    max_seqlen_q,
    cache_seqlens,
    page_table,
    causal,
    num_splits,
    qv=None,
    softmax_scale=None,
):
    if qv is not None:
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    return over_pages(q, k, v, cu_seqlens_q, page_table, cache_seqlens, causal, scale=softmax_scale)


def varlen_4(q, k, v, *, seqused_k=None, page_table=None, **options):
    if page_table is None:
        return varlen_2(q, k, v, **options), None
    return over_pages(q, k, v, options["cu_seqlens_q"], page_table, seqused_k, options["causal"]), None


def spans(boundaries):
    assert boundaries.dtype == torch.int32
    return [slice(*pair) for pair in itertools.pairwise(boundaries)]


class Prefill:
    def __init__(self, float_workspace_buffer, kv_layout):
        assert kv_layout == "NHD"

    def plan(
        self,
        queries,
        keys,
        heads,
        kv_heads,
        head_dim,
        head_dim_vo=None,
        *,
        causal,
        window_left,
        q_data_type,
        kv_data_type,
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

    def run(self, q, paged_kv_cache, *, enable_pdl, k_scale=1, v_scale=1):
        results = []
        for query, (pages, last) in zip(q, self.sequences, strict=True):
            length = (len(pages) - 1) * self.page_size + last
            k, v = (cache.float()[pages].flatten(0, 1)[:length] for cache in paged_kv_cache)
            results.append(attend(query[None], k * k_scale, v * v_scale, False, self.before))
        return torch.cat(results)


class PagedPrefill(Prefill):
    def plan(self, queries, indptr, indices, last_page_len, heads, kv_heads, head_dim, page_size, **options):
        lengths = (indptr.diff() - 1) * page_size + last_page_len
        self.sequences = queries, [indices[span] for span in spans(indptr)], lengths, options["causal"]

    def run(self, q, paged_kv_cache, *, enable_pdl):
        return over_pages(q, *paged_kv_cache, *self.sequences)


class Mla:
    def __init__(self, float_workspace_buffer):
        pass

    def plan(
        self, queries, indptr, indices, lengths, heads, ckv, kpe, page_size, causal, scale, q_type, kv_type
    ):
        self.sequences, self.scale = (
            (queries, [indices[span] for span in spans(indptr)], lengths, causal),
            scale,
        )

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache):
        q, k = torch.cat([q_nope, q_pe], -1), torch.cat([ckv_cache, kpe_cache], -1)
        return over_pages(q, k[:, :, None], ckv_cache[:, :, None], *self.sequences, scale=self.scale)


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


def int4_pack(pairs, inner_k_tiles):
    """torch's kernel for the CPU takes the same codes, each in a word, and rows in sixteens."""
    assert (
        torch.ops.aten._convert_weight_to_int4pack(pairs.to("meta"), inner_k_tiles).numel() * 4
        == pairs.numel()
    )
    codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).int()
    return torch._convert_weight_to_int4pack_for_cpu(torch.cat([codes, codes]), 1)


def int4_mm(x, packed, group_size, pairs):
    twice = torch._weight_int4pack_mm_for_cpu(x, packed, group_size, torch.cat([pairs, pairs], 1))
    return twice[:, : pairs.shape[1]].contiguous()


def install():
    modules = {
        "flash_attn.flash_attn_interface": {
            "flash_attn_func": flash_attn_2,
            "flash_attn_varlen_func": varlen_2,
        },
        "flash_attn_interface": {
            "flash_attn_func": flash_attn_3,
            "flash_attn_varlen_func": varlen_3,
            "flash_attn_with_kvcache": with_kvcache_3,
        },
        "flash_attn.cute": {"flash_attn_func": flash_attn_4, "flash_attn_varlen_func": varlen_4},
        "flashinfer": {
            "BatchPrefillWithRaggedKVCacheWrapper": Prefill,
            "BatchDecodeWithPagedKVCacheWrapper": Decode,
            "BatchPrefillWithPagedKVCacheWrapper": PagedPrefill,
            "mla": SimpleNamespace(BatchMLAPagedAttentionWrapper=Mla),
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
    torch._convert_weight_to_int4pack, torch._weight_int4pack_mm = int4_pack, int4_mm
