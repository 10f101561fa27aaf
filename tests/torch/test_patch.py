"""tilewright.torch.patch on tiny random models, against PyTorch's eager attention in float32."""

import copy
import functools
import io
import pickle

import pytest
import torch
from torch import nn

import tilewright as tw
import tilewright.torch as twt

transformers = pytest.importorskip("transformers")

from examples.generate import Products  # noqa: E402
from tests.torch.cases import Calls  # noqa: E402
from tests.torch.models import LEFT_PADDED, SIZES, TOKENS, assert_near, build, generate, pair  # noqa: E402
from tilewright.torch._masks import KeyRanges  # noqa: E402


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "mistral", "gpt_oss"])
def test_a_left_padded_batch_generates_as_pytorch_does(kind, cache):
    model, reference = pair(kind)
    with Products() as products:
        tokens, logits = generate(model, cache_implementation=cache)
    expected_tokens, expected_logits = generate(reference)
    assert torch.equal(tokens, expected_tokens)
    assert_near(logits, expected_logits)
    assert not products.theirs and products.ours["attention"] == 3 * model.config.num_hidden_layers
    assert products.ours["moe"] == 3 * model.config.num_hidden_layers * (kind in ("qwen3_moe", "gpt_oss"))


@pytest.mark.parametrize("kind", ["llama", "mistral", "bert"])
@pytest.mark.parametrize("mask", [None, [[1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 0]]])
def test_padding_at_either_end(kind, mask):
    model, reference = pair(kind)
    mask = mask and torch.tensor(mask)
    result, expected = (one(TOKENS, attention_mask=mask)[0] for one in (model, reference))
    # A query before its sequence's first key sees none.
    assert_near(result[:, 1:], expected[:, 1:])


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("mask", [None, LEFT_PADDED])
def test_a_prompt_in_pieces(kind, static, mask):
    model, reference = pair(kind)
    make = (
        functools.partial(transformers.StaticCache, max_cache_len=9) if static else transformers.DynamicCache
    )
    cache = make(config=model.config)
    pieces = [
        model(
            TOKENS[:, start:end], attention_mask=mask if mask is None else mask[:, :end], cache=cache
        ).logits
        for start, end in ((0, 1), (1, 3), (3, 6))
    ]
    assert_near(torch.cat(pieces, 1)[:, 2:], reference(TOKENS, attention_mask=mask).logits[:, 2:])


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe", "mistral"])
def test_a_patched_model_compiles_whole(kind):
    model, _ = pair(kind)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    inputs = {"attention_mask": LEFT_PADDED, "use_cache": False}
    assert torch.equal(compiled(TOKENS, **inputs).logits, model(TOKENS, **inputs).logits)


def test_generate_compiles_its_decoding_step_once():
    model, _ = pair("llama", num_hidden_layers=1)
    expected = generate(model, cache_implementation="static")
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    options = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": 3}
    assert torch.equal(model.generate(TOKENS, attention_mask=LEFT_PADDED, **options), expected[0])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_decoding_step_reads_no_value_on_the_host():
    """Meta tensors have none to read."""
    model, _ = pair("qwen3_moe")
    model.to("meta")
    cache = transformers.StaticCache(config=model.config, max_cache_len=9)
    for start, end in ((0, 5), (5, 6)):
        inputs = {"input_ids": TOKENS[:, start:end], "attention_mask": LEFT_PADDED[:, :end]}
        logits = model(**{name: x.to("meta") for name, x in inputs.items()}, cache=cache).logits
    assert logits.shape == (2, 1, 64)


def test_boundaries_need_those_of_the_keys():
    with pytest.raises(tw.UnsupportedError, match=r"needs cu_seq_lens_k.*attention=False"):
        pair("llama")[0](TOKENS, cu_seq_lens_q=torch.tensor([0, 3, 6, 12]))


def test_a_model_that_asks_its_mask_for_a_tensors_attribute_is_told_so():
    with pytest.raises(AttributeError, match=r"is no tensor.*attention=False"):
        KeyRanges(6, None, None, None, None).to("cpu")


def test_layers_that_were_made_bidirectional_need_a_mask_that_is():
    model, eager = build("llama"), build("llama")
    reference = copy.deepcopy(model).float()
    model.set_attn_implementation("sdpa")
    for one in (model, eager):
        twt.patch(one)
        for layer in one.model.layers:
            layer.self_attn.is_causal = False
    assert_near(eager(TOKENS).logits, reference(TOKENS).logits)
    with pytest.raises(tw.UnsupportedError, match=r"mask is causal.*is_causal=False"):
        model(TOKENS)
    assert_near(model(TOKENS, is_causal=False).logits, reference(TOKENS, is_causal=False).logits)


def test_a_model_that_adds_to_its_mask_is_told_so():
    with pytest.raises(tw.UnsupportedError, match=r"adds a bias.*attention=False"):
        torch.zeros(6) + KeyRanges(6, None, None, None, None)


def test_a_pickled_model_registers_its_attention_where_it_is_loaded():
    class Importing(pickle.Unpickler):
        def find_class(self, module, name):
            imported.add(module)
            return super().find_class(module, name)

    imported = set()
    Importing(io.BytesIO(pickle.dumps(pair("llama")[0]))).load()
    assert transformers.AttentionInterface()["tilewright"].__module__ in imported


def test_compiled_code_refuses_a_mask_too():
    model = torch.compile(pair("mistral")[0], fullgraph=True, backend="aot_eager")
    model(TOKENS, attention_mask=LEFT_PADDED, use_cache=False)
    with pytest.raises(RuntimeError, match="padding only at"):
        model(TOKENS, attention_mask=torch.tensor([[1] * 6, [1, 0, 1, 1, 1, 1]]), use_cache=False)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_weights_state_and_other_models_are_untouched(kind, tmp_path):
    model = build(kind)
    sibling = type(model)(model.config).eval()
    before, saved = model.state_dict(keep_vars=True), model.config.to_json_string()
    report = twt.patch(model)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert model.config.to_json_string() == saved and not report.left and twt.patch(model) == report
    with Products() as products:
        sibling(TOKENS)
    assert products.theirs and not products.ours

    model.save_pretrained(tmp_path)
    assert "tilewright" not in (tmp_path / "config.json").read_text().lower()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    ("kind", "name", "reason"),
    [
        ("t5", "encoder.block.0.layer.0.SelfAttention", "only the attention that transformers ships"),
        ("qwen3_moe", "model.layers.0.mlp.experts", "torch.float32"),
    ],
)
def test_what_is_left_is_reported_and_still_right(kind, name, reason):
    model = build(kind, torch.float32)
    inputs = {"attention_mask": LEFT_PADDED} | ({"decoder_input_ids": TOKENS} if kind == "t5" else {})
    expected = model(TOKENS, **inputs)[0]
    report = twt.patch(model)
    assert reason in report.left[name] and reason in str(report)
    assert_near(model(TOKENS, **inputs)[0][:, 2:], expected[:, 2:])


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "no use_bidirectional_attention"),
        ("beit", {"use_relative_position_bias": True}, "position_bias"),
        ("swin", {"depths": [1], "num_attention_heads": [4]}, "position_bias"),
        ("doge", {"num_key_value_heads": 4}, "a bias from its mask"),
        ("deepseek_v32", {"num_key_value_heads": 4}, "no indices"),
    ],
)
def test_attention_that_would_fail_when_called_is_left(kind, settings, reason):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
        report = twt.patch(transformers.AutoModel.from_config(config))
    assert "attention" not in report.replaced.values() and reason in str(report)


def test_linear_layers_that_pytorch_would_bypass_are_left():
    report = twt.patch(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    assert not report.replaced and "kernel of PyTorch's" in report.left["linear1"]


def test_a_plain_module():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = [nn.Linear(8, 8), nn.Linear(8, 8), Doubled(8, 8), nn.Linear(8, 8).double(), nn.Linear(8, 8)]
    layers[4].forward = lambda x: x
    report = twt.patch(nn.Sequential(*layers, nn.Conv2d(2, 2, 3), nn.Embedding(4, 4), nn.LayerNorm(4)))
    assert report.replaced == {"0": "linear", "1": "linear"} and list(report.left) == ["2", "3", "4", "5"]
    assert "Replaced 2 modules\n  * (2): linear\nLeft 4 modules\n  2: Doubled" in str(report)
    with pytest.raises(tw.ShapeError, match="must be a torch"):
        twt.patch("gpt2")


class Packed(nn.Module):
    def __init__(self, persistent=True, **buffers):
        super().__init__()
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_linear_layers_are_reported_however_they_hold_their_weights():
    flat, buffered = Packed(codes=torch.zeros(32, dtype=torch.uint8)), nn.Linear(8, 8)
    flat.in_features = 8
    del buffered.weight
    buffered.register_buffer("weight", torch.zeros(8, 8, dtype=torch.int8))
    layers = {
        "gptq": Packed(qweight=torch.zeros(2, 16, dtype=torch.int32), scales=torch.ones(1, 16)),
        "fp8": Packed(weight=torch.zeros(8, 8, dtype=torch.float8_e4m3fn)),
        "flat": flat,
        "buffered": buffered,
        "scripted": torch.jit.script(nn.Linear(8, 8)),
        "dynamic": torch.ao.nn.quantized.dynamic.Linear(8, 8),
    }
    others = {
        "mask": Packed(causal=torch.ones(4, 4, dtype=torch.bool), index=torch.ones(4, 4, dtype=torch.int64)),
        "rotary": Packed(persistent=False, cos=torch.ones(4, 4)),
        "norm": nn.BatchNorm1d(4),
    }
    report = twt.patch(nn.ModuleDict(layers | others))
    assert not report.replaced and list(report.left) == list(layers)
    assert "Left 6 modules\n  gptq: Packed uses its qweight in a way" in str(report)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3_moe", "gpt_oss"])
def test_a_config_reaches_every_op(kind):
    model, reference = pair(kind)
    twt.patch(model, config=tw.Config(batch_invariant=True))
    with Calls() as calls:
        assert_near(model(TOKENS).logits, reference(TOKENS).logits)
    assert "tilewright::attention" in calls.names and None not in calls.configs

    twt.patch(model)
    with Calls() as calls:
        model(TOKENS)
    assert set(calls.configs) == {None}
    with pytest.raises(tw.ShapeError, match="config must be"):
        twt.patch(model, config=model.config)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_a_model_that_is_widened_after_patch_runs_on_torch(kind):
    model = build(kind)
    reference = copy.deepcopy(model).double()
    reference.set_experts_implementation("eager")
    twt.patch(model, attention=False)
    assert torch.equal(model.double()(TOKENS).logits, reference(TOKENS).logits)
