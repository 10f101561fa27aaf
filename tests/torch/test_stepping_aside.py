"""Calls that a patched model hands to its own code: for their masks, or for their gradients."""

import contextlib
import copy
import warnings

import pytest
import torch

import tilewright as tw
import tilewright.torch as twt
from tests.torch.models import LEFT_PADDED, TOKENS, assert_near, build, generate, pair, transformers

from examples.generate import Products  # isort: skip
from tilewright.torch import _masks, _transformers  # isort: skip

pytestmark = pytest.mark.usefixtures("afresh", "inference")

HOLED, RIGHT_PADDED = torch.tensor([[1] * 6, [1, 0, 1, 1, 1, 1]]), LEFT_PADDED.flip(1)
PREFIX = torch.where(torch.ones(6, 6).tril().bool() | (torch.arange(6) < 3), 0.0, -1e4).expand(2, 1, 6, 6)


@contextlib.contextmanager
def warns_once(words):
    with pytest.warns(tw.PerformanceWarning, match=words) as caught:
        yield
    assert [one.filename for one in caught if one.category is tw.PerformanceWarning] == [__file__]


def patched(kind, implementation, **settings):
    model = build(kind, **settings)
    reference = copy.deepcopy(model).float()
    model.config._attn_implementation = implementation
    twt.patch(model)
    return model, reference


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"attention_mask": HOLED}, "not one range of keys"),
        ({"attention_mask": PREFIX.half()}, "not one range of keys"),
        ({"unheard_of_bias": torch.ones(6)}, "no unheard_of_bias"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "implementation"),
    [
        ("llama", "eager"),
        ("mistral", "sdpa"),
        ("gemma2", "flash_attention_2"),
        ("gpt_oss", "flash_attention_3"),
    ],
)
def test_what_the_kernel_cannot_express_goes_to_the_models_own_attention(kind, implementation, inputs, words):
    model, reference = patched(kind, implementation)
    with warns_once(words), Products() as products:
        results = [model(TOKENS, **inputs).logits for _ in range(2)]
    assert_near(results[1], reference(TOKENS, **inputs).logits)
    assert products.ours["linear"] and not products.ours["attention"]
    with Products() as products:
        model(TOKENS, attention_mask=LEFT_PADDED)
    assert products.ours["attention"] and not products.theirs


def test_the_weights_of_attention_can_be_asked_for():
    model, reference = pair("llama")
    with warns_once("no output_attentions"):
        weights = model(TOKENS, output_attentions=True).attentions
    assert_near(torch.stack(weights), torch.stack(reference(TOKENS, output_attentions=True).attentions))


def test_an_images_tokens_see_each_other():
    model, reference = pair("llama")
    blocks = torch.tensor([[-1, 0, 0, 0, -1, -1]] * 2)

    def logits(one):
        embedded = one.model.embed_tokens(TOKENS)
        mask = transformers.masking_utils.create_causal_mask(
            one.config, embedded, None, None, block_sequence_ids=blocks
        )
        return one(TOKENS, attention_mask=mask).logits

    with warns_once("not one range of keys"):
        assert_near(logits(model), logits(reference))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The host looks at a mask only where that is worth a wait. Gives each such choice."""
    waits = []
    monkeypatch.setattr(_masks, "_may_wait", lambda _, is_worth_it: waits.append(is_worth_it) or is_worth_it)
    return waits


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", [RIGHT_PADDED, HOLED], ids=["right", "holed"])
def test_generating_from_any_padding(mask, cache, as_on_a_gpu):
    model, reference = pair("mistral", sliding_window=5)
    generate(model, cache_implementation=cache)
    assert as_on_a_gpu == [True, False, False]
    with pytest.warns(tw.PerformanceWarning) as caught:
        tokens, logits = generate(model, mask, cache_implementation=cache)
    assert len(caught) == 1 and torch.equal(tokens, generate(reference, mask)[0])
    assert_near(logits, generate(reference, mask)[1])


@pytest.mark.exhaustive
def test_a_compiled_step_follows_a_prompt_that_was_padded_on_the_right():
    model, reference = patched("llama", "sdpa", num_hidden_layers=1)
    mask = torch.nn.functional.pad(RIGHT_PADDED, (0, 1), value=1)

    def stepped(one, step):
        cache = transformers.DynamicCache(config=one.config)
        one(TOKENS, attention_mask=RIGHT_PADDED, cache=cache)
        return step(TOKENS[:, :1], attention_mask=mask, cache=cache).logits

    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_near(stepped(model, compiled), stepped(reference, reference))


@pytest.mark.parametrize(
    ("kind", "implementation", "inputs"),
    [
        ("llama", "sdpa", {}),
        ("llama", "eager", {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False}),
        pytest.param("gpt_oss", "eager", {"attention_mask": RIGHT_PADDED}, marks=pytest.mark.exhaustive),
        ("qwen3_moe", "sdpa", {"attention_mask": RIGHT_PADDED}),
        ("gpt2", "eager", {}),  # which has dropout
    ],
)
def test_a_patched_model_trains_as_it_did(kind, implementation, inputs):
    model = build(kind).train()
    model.config._attn_implementation = implementation
    reference = copy.deepcopy(model)
    assert not twt.patch(model).left
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", tw.PerformanceWarning)
        for one in (model, reference):
            torch.manual_seed(0)
            one(TOKENS, labels=TOKENS, **inputs).loss.backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0.03 * float(theirs.grad.abs().max()))


def test_inference_with_autograd_on_is_told_the_cure():
    model, reference = pair("qwen3_moe")
    cache = transformers.DynamicCache(config=model.config)
    model(TOKENS[:, :3], attention_mask=LEFT_PADDED[:, :3], cache=cache)
    with torch.enable_grad(), warns_once(r"autograd is recording.*no_grad"):
        logits = model(TOKENS[:, 3:], attention_mask=LEFT_PADDED, cache=cache).logits
    assert_near(logits, reference(TOKENS, attention_mask=LEFT_PADDED).logits[:, 3:])


def test_packed_boundaries_are_found_once_for_all_layers(monkeypatch):
    (model, _), calls = patched("llama", "flash_attention_2"), []
    monkeypatch.setattr(_transformers, "boundaries_of", lambda x: calls.append(x) or _masks.boundaries_of(x))
    for _ in range(2):
        model(TOKENS[:1], position_ids=torch.tensor([[0, 1, 0, 1, 2, 3]]))
    assert len(calls) == 2 and model.config.num_hidden_layers == 2
