"""Patched models on packed and padded batches, and under transformers' continuous batching."""

import copy

import pytest
import torch

import tilewright.torch as twt
from tests.torch.cases import Calls
from tests.torch.models import TOKENS, assert_near, build, pair, transformers

pytestmark = pytest.mark.usefixtures("afresh")
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0], [0, 1, 0, 1, 2, 3]])


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", ["gemma2", "modernbert", "deepseek_v3"])
@pytest.mark.parametrize("second", [[1] * 6, [0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]], ids=str)
def test_caps_two_sided_windows_and_narrow_values(kind, second):
    (model, reference), mask = pair(kind), torch.tensor([[1] * 6, second])
    assert not [name for name in twt.patch(model).left if name.endswith("attn")]
    assert_near(*(one(TOKENS, attention_mask=mask)[0][mask.bool()] for one in (model, reference)))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_packing_marked_by_positions(kind, compiles):
    model, reference = pair(kind)
    model = torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model
    inputs = {"position_ids": POSITIONS, "use_cache": False}
    result = model(TOKENS, **inputs)[0]
    assert_near(result, reference(TOKENS, **inputs)[0])
    assert_near(result[1:, 2:], reference(TOKENS[1:, 2:])[0])


def test_packing_builds_no_mask(monkeypatch):
    monkeypatch.delattr(transformers.masking_utils, "sdpa_mask")
    with Calls() as calls:
        pair("mistral")[0](TOKENS, position_ids=POSITIONS, use_cache=False)
    assert "tilewright::varlen_attention" in calls.names


def test_packing_as_flash_attention_takes_it():
    """By boundaries, or by positions even with a cache."""
    model, reference = pair("mistral")
    tokens, positions, starts = TOKENS[1:], POSITIONS[1:], torch.tensor([0, 2, 6])
    expected = reference(tokens, position_ids=positions, use_cache=False).logits
    assert_near(
        model(tokens, position_ids=positions, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits, expected
    )
    assert_near(*(one(tokens, position_ids=positions).logits for one in (model, reference)))
    model.model.layers[0].self_attn._before_tilewright = "flash_attention_2"
    assert_near(model(tokens, position_ids=positions).logits, expected)


def served(model, prompts, **settings):
    found = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            page_size=16, num_blocks=32, max_batch_tokens=32, max_requests_per_batch=8, **settings
        ),
        progress_bar=False,
    )
    return [one.generated_tokens for one in found.values()]


def prompts_and_tokens(model):
    """Prompts after which no token wins by as little as float16 could change."""

    def draw(length):
        prompt = torch.randint(3, 64, (1, length))
        tokens = model.generate(prompt, max_new_tokens=4, do_sample=False)
        margins = -model(tokens).logits[0, -5:-1].topk(2).values.diff()
        return (prompt[0].tolist(), tokens[0, -4:].tolist()) if margins.min() > 0.02 else draw(length)

    return map(list, zip(*map(draw, (5, 37, 18)), strict=True))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_generate_batch_gives_the_unpatched_tokens(kind):
    model, reference = pair(kind)
    prompts, expected = prompts_and_tokens(reference)
    assert served(copy.deepcopy(model) if kind == "llama" else model, prompts) == expected
    assert model.config._attn_implementation == "tilewright"


@pytest.mark.parametrize("pads", [False, True], ids=["exact", "padded as for a graph"])
def test_generate_batch_decodes_from_its_pages(pads, monkeypatch):
    from transformers.generation.continuous_batching import initialization, model_runner

    from tilewright.torch import _transformers

    # transformers uses page tables, and pads, only with CUDA.
    check, init = initialization.ensure_block_table_is_available, model_runner.ModelRunner.__init__

    def check_as_with_cuda(*arguments):
        with monkeypatch.context() as inner:
            inner.setattr(torch.cuda, "is_available", lambda: True)
            check(*arguments)

    def padding(runner, *arguments, **keywords):
        init(runner, *arguments, **keywords)
        runner.pad_inputs = pads

    def attend(*arguments, **keywords):
        tables.append(keywords.get("page_table"))
        return twt.varlen_attention(*arguments, **keywords)

    monkeypatch.setattr(initialization, "ensure_block_table_is_available", check_as_with_cuda)
    monkeypatch.setattr(model_runner.ModelRunner, "__init__", padding)
    monkeypatch.setattr(_transformers, "varlen_attention", attend)
    (model, reference), tables = pair("llama"), []
    prompts, expected = prompts_and_tokens(reference)
    assert (
        served(
            model, prompts, max_blocks_per_request=4, q_padding_interval_size=16 * pads, use_cuda_graph=False
        )
        == expected
    )
    assert {len(table) for table in tables if table is not None} >= {4 if pads else 3}


def test_without_our_attention_generate_batch_is_transformers_own():
    model = build("llama", torch.float32)
    prompts, expected = prompts_and_tokens(model)
    twt.patch(model)
    twt.patch(model, attention=False)
    assert served(model, prompts) == expected and model.config._attn_implementation == "eager"
