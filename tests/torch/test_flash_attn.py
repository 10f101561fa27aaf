"""tilewright.flash_attn."""

import pytest
import torch

import tilewright as tw
from tests.runtime.docstrings import check_sections, run_example
from tests.torch.cases import assert_same, ids
from tilewright import flash_attn
from tilewright.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.usefixtures("afresh")
OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.3},
    {"causal": True, "window_size": (2, 2), "softcap": 1.5},
    {"window_size": (1, -1), "s_aux": torch.arange(4.0)},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ",".join(options))


def normal(*shape):
    return torch.randn(*shape, 16).half()


def plain(q, k, v, causal=False, softmax_scale=0.25, window_size=(-1, -1), softcap=0, s_aux=None):
    """Of one sequence, with its lse."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * softmax_scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (torch.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    lse = scores.logsumexp(-1) if s_aux is None else scores.logsumexp(-1).logaddexp(s_aux.double()[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), v), lse


def assert_near(results, expected):
    for result, one in zip(results, expected, strict=True):
        torch.testing.assert_close(result.double(), one, rtol=0, atol=3e-3)


@every_option
def test_a_dense_batch(options):
    q, k, v = normal(2, 3, 4), normal(2, 7, 2), normal(2, 7, 2)
    out, lse, _ = flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert out.is_contiguous()
    assert_same(flash_attn_func(q, k, v, return_lse=True, **options), (out, lse))
    assert_near((out[1], lse[1]), plain(q[1], k[1], v[1], **options))


@every_option
@pytest.mark.parametrize("keys", ["packed", "block_table", "seqused_k"])
def test_packed_sequences(options, keys):
    q, k, v = normal(5, 4), normal(12, 2), normal(12, 2)
    arrays, named = (k, v, ids(0, 2, 5), ids(0, 4, 11)), {}
    if keys != "packed":
        table = ids([0, -1], [1, 2])
        arrays = (k.view(3, 4, 2, 16), v.view(3, 4, 2, 16), *arrays[2:])
        named = (
            {"block_table": table} if keys == "block_table" else {"page_table": table, "seqused_k": ids(4, 7)}
        )
    out, lse, _ = flash_attn_varlen_func(q, *arrays, 3, 7, return_attn_probs=True, **named, **options)
    assert_near((out[2:], lse[:, 2:]), plain(q[2:], k[4:11], v[4:11], **options))


@every_option
@pytest.mark.parametrize("where", ["rows", "cache_batch_idx", "block_table"])
def test_appending_to_a_cache(options, where):
    q, k, v, caches = normal(2, 2, 4), normal(2, 2, 2), normal(2, 2, 2), normal(2, 3, 8, 2)
    row, expected = 1 if where == "rows" else 2, caches.clone()
    expected[:, 0, :2], expected[:, row, 3:5] = torch.stack([k, v]).unbind(1)
    named = {"rows": {}, "cache_batch_idx": {where: ids(0, 2)}, "block_table": {where: ids([0, 1], [4, 5])}}[
        where
    ]
    views = caches.view(2, 6, 4, 2, 16) if where == "block_table" else caches
    out, lse = flash_attn_with_kvcache(
        q, *views, k, v, cache_seqlens=ids(0, 3), return_softmax_lse=True, **named, **options
    )
    assert_same(caches, expected)
    assert_near((out[1], lse[1]), plain(q[1], *expected[:, row, :5], **options))


def test_padding_and_a_full_row_write_nothing():
    new, caches = normal(3, 1, 1), normal(2, 3, 4, 1)
    before = caches.clone()
    out = flash_attn_with_kvcache(
        new, *caches, new, new, cache_seqlens=ids(-1, 4, 0), page_table=ids([0], [1], [-1])
    )
    assert_same(caches, before)
    assert not out[0].any() and not out[2].any()


def test_a_whole_cache_and_packed_queries():
    q, (k, v) = normal(2, 3, 2), normal(2, 2, 8, 2)
    expected = flash_attn_func(q, k, v, causal=True).double()
    packed = flash_attn_with_kvcache(
        q.flatten(0, 1), k, v, cache_seqlens=8, causal=True, cu_seqlens_q=ids(0, 3, 6), max_seqlen_q=3
    )
    assert_near((flash_attn_with_kvcache(q, k, v, causal=True), packed.view_as(q)), (expected, expected))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_one_compiled_graph_serves_every_length(backend):
    def step(q, keys, values, lengths, starts, longest):
        prompt = flash_attn_varlen_func(
            q[:, 0], q[:, 0], q[:, 0], starts, starts, longest, longest, causal=True
        )
        dense = flash_attn_func(q, keys, values, window_size=(3, 0), softcap=2.0)
        return prompt, dense, flash_attn_with_kvcache(q, keys, values, q, q, cache_seqlens=lengths)

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    caches = [normal(2, 8, 2) for _ in "kv"]
    copies = [cache.clone() for cache in caches]
    for longest in (1, 2):
        q, others = normal(2, 1, 2), (ids(longest, 5), ids(0, longest, 2), longest)
        with torch.compiler.set_stance("default" if longest == 1 else "fail_on_recompile"):
            assert_same(compiled(q, *caches, *others), step(q, *copies, *others))
        assert_same(caches, copies)


@pytest.mark.parametrize(
    "name, value",
    [
        ("dropout_p", 0.1),
        ("alibi_slopes", torch.zeros(1)),
        ("attention_chunk", 8),
        ("k_descale", torch.ones(1)),
    ],
)
def test_what_we_lack_is_refused_by_name(name, value):
    q = normal(1, 2, 1)
    for call in (
        lambda **named: flash_attn_func(q, q, q, **named),
        lambda **named: flash_attn_varlen_func(q[0], q[0], q[0], ids(0, 2), ids(0, 2), 2, 2, **named),
        lambda **named: flash_attn_with_kvcache(q, q, q, **named),
    ):
        with pytest.raises(tw.UnsupportedError, match=f"no {name}"):
            call(**{name: value})
        with pytest.raises(TypeError, match="casual"):
            call(casual=True)
        call(attention_chunk=0, num_splits=4, pack_gqa=True)


@pytest.mark.parametrize(
    "named, words",
    [
        ({"rotary_cos": torch.ones(1)}, "no rotary_cos"),
        ({"cache_leftpad": ids(0)}, "no cache_leftpad"),
        ({"k": normal(1, 1, 1), "cache_seqlens": 0}, "both k and v"),
        ({"k": normal(1, 1, 1), "v": normal(1, 1, 1)}, "give cache_seqlens"),
        ({"cache_seqlens": torch.tensor([1])}, "must be int32"),
        ({"block_table": ids([0]), "page_table": ids([0])}, "give only one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_of_a_cache(named, words):
    q = normal(1, 1, 1)
    with pytest.raises(tw.Error, match=words):
        flash_attn_with_kvcache(q, normal(1, 4, 1), normal(1, 4, 1), **named)


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_the_docstring(name):
    check_sections(getattr(flash_attn, name))
    run_example(getattr(flash_attn, name), tilewright=tw, torch=torch, device="cpu")
