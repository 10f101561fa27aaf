"""vLLM's own attention layer on the backend, with what the engine does only on a GPU or for other models."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheLayout

import tilewright as tw
from tilewright.vllm.backend import TilewrightBackend

pytestmark = pytest.mark.exhaustive

HEADS, KV_HEADS, PAGE, PAGES_EACH, SCALE = 4, 2, 16, 4, 0.1
LENGTHS = (37, 3, 20)


@pytest.fixture
def config():
    torch.manual_seed(0)
    config = VllmConfig()
    with set_current_vllm_config(config), torch.inference_mode():
        yield config


def make_layer(
    dims=(64, 64), dtype=torch.float16, cache_dtype="auto", layout=KVCacheLayout.LBNHC, prefix="0", **options
):
    layer = Attention(
        HEADS,
        dims[0],
        SCALE,
        KV_HEADS,
        head_size_v=dims[1],
        cache_config=CacheConfig(cache_dtype=cache_dtype),
        prefix=f"layers.{prefix}",
        attn_backend=TilewrightBackend,
        **options,
    )
    # The second of two layers, full of NaN.
    shape, order = (2, 1 + len(LENGTHS) * PAGES_EACH, KV_HEADS, PAGE, sum(dims)), layout.stride_order
    stored = torch.empty(
        [shape[axis] for axis in order], dtype=torch.uint8 if cache_dtype == "fp8" else dtype
    )
    stored.view(torch.uint8).fill_(255)
    layer.kv_cache = stored.permute([order.index(axis) for axis in range(5)])[1]
    return layer


def make_sequences(dims=(64, 64), dtype=torch.float16):
    heads = ((HEADS, dims[0]), (KV_HEADS, dims[0]), (KV_HEADS, dims[1]))
    return [[torch.randn(length, *head).to(dtype) for head in heads] for length in LENGTHS]


def make_step(spans, padding=0, **fields):
    """Each sequence's tokens from `start` to `stop`, padded as for a full CUDA graph."""
    table = (
        1 + torch.arange(len(LENGTHS) * PAGES_EACH, dtype=torch.int32).view(PAGES_EACH, -1).T[: len(spans)]
    )
    places = [torch.arange(*span) for span in spans]
    slots = [pages[at // PAGE] * PAGE + at % PAGE for pages, at in zip(table, places, strict=True)]
    starts = torch.tensor([0, *itertools.accumulate([*map(len, places), *[0] * padding])], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor([stop for _, stop in spans] + [0] * padding, dtype=torch.int32),
        num_reqs=len(spans) + padding,
        num_actual_tokens=int(starts[-1]) + padding,
        max_query_len=max(map(len, places)),
        max_seq_len=max(stop for _, stop in spans),
        block_table_tensor=torch.cat([table, table.new_zeros(padding, PAGES_EACH)]),
        slot_mapping=torch.cat([*slots, torch.full([padding], -1)]),
        **fields,
    )


def build(config, step, common_prefix_len=0):
    builder = TilewrightBackend.get_builder_cls()(None, [], config, torch.device("cpu"))
    return builder.build(common_prefix_len, step)


def run(config, layer, sequences, spans, extra_rows=0, padding=0, **fields):
    """Each sequence's results. Piecewise CUDA graphs add `extra_rows` of which the step says nothing."""
    step, name = make_step(spans, padding, **fields), layer.layer_name
    operands = []
    for arrays in zip(*sequences, strict=True):
        rows = torch.cat([x[start:stop] for x, (start, stop) in zip(arrays, spans, strict=True)]).flatten(1)
        operands.append(torch.cat([rows, rows.new_full((padding + extra_rows, rows.shape[1]), torch.nan)]))
    # Views of one projection, as in a model.
    q, k, v = torch.cat(operands, 1).split([x.shape[1] for x in operands], 1)
    with set_forward_context({name: build(config, step)}, config, slot_mapping={name: step.slot_mapping}):
        result = layer(q, k, v)
    return result[: step.query_start_loc[-1]].split([stop - start for start, stop in spans])


def reference(q, k, v, causal=True, per_layer_sliding_window=None, logits_soft_cap=None, sinks=None):
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * SCALE
    if logits_soft_cap:
        scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
    back = torch.arange(len(q))[:, None] - torch.arange(len(k))
    hidden = (causal & (back < 0)) | (back.abs() >= (per_layer_sliding_window or len(k)))
    weights = scores.exp().masked_fill(hidden, 0)
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v).flatten(1)


def assert_near(results, expected):
    for found, wanted in zip(results, expected, strict=True):
        tolerance = 2e-2 if found.dtype == torch.bfloat16 else 3e-3
        torch.testing.assert_close(found.double(), wanted, atol=tolerance, rtol=0)


def in_two_steps(config, layer, sequences, **padding):
    """The second has a decode between two chunks."""
    cuts = (21, 2, 7)
    first = run(config, layer, sequences, [(0, cut) for cut in cuts], **padding)
    second = run(config, layer, sequences, list(zip(cuts, LENGTHS, strict=True)), **padding)
    return [torch.cat(pair) for pair in zip(first, second, strict=True)]


@pytest.mark.parametrize("layout", KVCacheLayout)
def test_every_layout_of_the_cache(config, layout):
    sequences = make_sequences()
    assert_near(
        in_two_steps(config, make_layer(layout=layout), sequences), [reference(*x) for x in sequences]
    )


@pytest.mark.parametrize("padding", [{"padding": 3}, {"extra_rows": 5}], ids=["full", "piecewise"])
def test_the_padding_of_cuda_graphs(config, padding):
    layer, sequences = make_layer(), make_sequences()
    assert_near(in_two_steps(config, layer, sequences, **padding), [reference(*x) for x in sequences])
    assert layer.kv_cache[0].isnan().all()


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        ((80, 80), torch.bfloat16),
        ((192, 128), torch.bfloat16),
        ((512, 512), torch.bfloat16),
        ((20, 20), torch.float16),
        ((64, 64), torch.float32),
    ],
    ids=str,
)
def test_head_sizes_and_dtypes(config, dims, dtype):
    layer, sequences = make_layer(dims, dtype), make_sequences(dims, dtype)
    assert_near(in_two_steps(config, layer, sequences), [reference(*x) for x in sequences])


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_a_cap_and_sinks(config, causal):
    sinks = torch.nn.Parameter(torch.randn(HEADS).half(), requires_grad=False)
    options, sequences = (
        {"per_layer_sliding_window": 5, "logits_soft_cap": 1.5, "sinks": sinks},
        make_sequences(),
    )
    results = run(config, make_layer(**options), sequences, [(0, n) for n in LENGTHS], causal=causal)
    assert_near(results, [reference(*x, causal, **options) for x in sequences])


def test_fp8_with_a_scale_for_each_head(config):
    def stored(x, scale):
        return (x / scale[:, None]).to(torch.float8_e4m3fn).float() * scale[:, None]

    layer, sequences = make_layer(cache_dtype="fp8"), make_sequences()
    layer._k_scale, layer._v_scale = torch.tensor([0.03, 1.3]), torch.tensor([0.7, 0.02])
    expected = [reference(q, stored(k, layer._k_scale), stored(v, layer._v_scale)) for q, k, v in sequences]
    assert_near(in_two_steps(config, layer, sequences), expected)


def test_a_layer_that_shares_a_cache_only_reads_it(config):
    owner, sharer = make_layer(), make_layer(prefix="1", kv_sharing_target_layer_name="layers.0")
    sharer.kv_cache = owner.kv_cache
    first, second = make_sequences(), make_sequences()
    in_two_steps(config, owner, first)
    expected = [reference(q, k, v) for (q, _, _), (_, k, v) in zip(second, first, strict=True)]
    assert_near(in_two_steps(config, sharer, second), expected)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"alibi_slopes": [1.0] * HEADS}, "ALiBi"),
        ({"cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
    ],
)
def test_a_layer_is_refused_by_name(config, options, name):
    with pytest.raises(tw.UnsupportedError, match=name):
        make_layer(**options)


def test_context_parallelism_is_refused(config, monkeypatch):
    group = SimpleNamespace(world_size=2, rank_in_group=0)
    monkeypatch.setattr("vllm.distributed.parallel_state.get_pcp_group", lambda: group)
    with pytest.raises(tw.UnsupportedError, match="context parallelism"):
        make_layer()


def test_batch_invariance_is_refused(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(tw.UnsupportedError, match="VLLM_BATCH_INVARIANT"):
        make_layer()


@pytest.mark.parametrize(
    ("prefix", "fields", "name"),
    [
        (16, {}, "cascade"),
        (0, {"causal": torch.tensor([True])}, "causal flag"),
        (0, {"mm_req_doc_ranges": {0: [(1, 3)]}}, "multimodal"),
        (0, {"rswa_prefix_lens": torch.tensor([2])}, "R-SWA"),
    ],
)
def test_a_step_is_refused_by_name(config, prefix, fields, name):
    with pytest.raises(tw.UnsupportedError, match=name):
        build(config, make_step([(0, 20)], **fields), prefix)


@pytest.mark.parametrize("scale", ["output_scale", "output_block_scale"])
def test_output_quantisation_is_refused(config, scale):
    layer, ((q, k, v), *_) = make_layer(), make_sequences()
    with pytest.raises(tw.UnsupportedError, match="output quantisation"):
        layer.impl.forward(
            layer, q, k, v, layer.kv_cache, None, torch.empty_like(q), **{scale: torch.ones(())}
        )
