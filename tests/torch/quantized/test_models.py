"""patch on quantised checkpoints, against twins that their makers have dequantised."""

import copy
import functools
import pickle
import weakref

import pytest
import torch
from torch import nn

import tilewright.torch as twt
from examples.generate import Products
from tests.torch.models import TOKENS, transformers
from tests.torch.quantized import checkpoints
from tests.torch.quantized.checkpoints import assert_same_bits, load, scheme_of, tensors_in, tiny, twin

pytestmark = pytest.mark.usefixtures("afresh", "inference")


def compressed(*schemes, **settings):
    return lambda folder: checkpoints.save_compressed(tiny("llama", **settings), folder, *schemes)


def fp8_moe(**settings):
    sizes = {"moe_intermediate_size": 128, "num_key_value_heads": 4}
    return lambda folder: checkpoints.save_fp8(tiny("qwen3_moe", **sizes), folder, **settings)


SAVERS = {
    "int4": compressed(scheme_of("W4A16")),
    "int4 with zeros": compressed(scheme_of("W4A16_ASYM", group_size=32), attention_bias=True),
    "nvfp4": compressed(scheme_of("NVFP4")),
    "mxfp4": compressed(scheme_of("MXFP4A16")),
    "fp8 by rows": compressed(scheme_of("FP8_DYNAMIC")),
    "fp8 by tensors": compressed(scheme_of("FP8")),
    "fp8 by blocks": compressed(scheme_of("FP8_BLOCK"), num_key_value_heads=4),
    "fp8 experts": fp8_moe(),
    "fp8 experts with e8m0": fp8_moe(scale_fmt="ue8m0"),
    "fp8 experts by tensors": fp8_moe(weight_block_size=None),
    "mxfp4 experts": lambda folder: checkpoints.save_mxfp4(tiny("gpt_oss", intermediate_size=96), folder),
    "partly int8": compressed(
        scheme_of("W4A16", ["re:.*self_attn.*"]), scheme_of("W8A16", ["re:.*mlp.*proj"])
    ),
}
FAMILIES = ["int4 with zeros", "fp8 experts", "mxfp4 experts"]


def among(names, *by_default):
    marks = {name: () if name in by_default else pytest.mark.exhaustive for name in names}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in names])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        SAVERS[name](folder := tmp_path_factory.mktemp("checkpoint"))
        return folder

    return folder_of


def assert_near(result, expected):
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=0.03 * float(expected.abs().max()))


def generate(model, prompts):
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    result = model.generate(prompts, **options)
    return result.sequences, torch.stack(result.logits)


def clearest_prompt(model):
    """Rounding would decide between two tokens that are almost tied."""
    prompts = torch.randint(3, 64, (16, 5))
    first, second = generate(model, prompts)[1].topk(2).values.unbind(-1)
    return prompts[(first - second).amin(0).argmax(), None]


def own_state(model):
    """transformers' gpt-oss has its experts outside its state_dict."""
    return model.hf_quantizer.get_state_dict_and_metadata(model)[0] or model.state_dict()


@among(list(SAVERS)[:-1], *FAMILIES)
def test_a_checkpoint_generates_as_its_twin_does_and_is_saved_as_it_came(name, saved, tmp_path):
    model = load(saved(name))
    before = own_state(model)
    model.save_pretrained(tmp_path / "unpatched")
    report = twt.patch(model)
    assert not report.left and f"of {name.split()[0]} weights" in str(report) and twt.patch(model) == report

    reference = twin(saved(name))
    prompt = clearest_prompt(reference)
    with Products() as products:
        tokens, logits = generate(model, prompt)
    expected_tokens, expected_logits = generate(reference, prompt)
    assert torch.equal(tokens, expected_tokens)
    assert_near(logits, expected_logits)
    assert not products.theirs and products.ours["moe" if "experts" in name else "gated_linear"] == 2
    assert not products.ours["dequantize"]

    assert_same_bits(model.state_dict(), before)
    model.save_pretrained(tmp_path / "patched")
    assert_same_bits(tensors_in(tmp_path / "patched"), tensors_in(tmp_path / "unpatched"))
    assert len({(tmp_path / one / "config.json").read_text() for one in ("patched", "unpatched")}) == 1


@pytest.mark.parametrize("name", ["int4 with zeros", "fp8 experts"])
def test_no_second_copy_is_kept(name, saved):
    model = load(saved(name))
    codes = [weakref.ref(x) for x in model.parameters() if x.dtype in (torch.int32, torch.float8_e4m3fn)]
    before = sum(x.nbytes for x in model.state_dict().values())
    twt.patch(model)
    assert codes and not any(reference() is not None for reference in codes)
    assert sum(x.nbytes for x in (*model.parameters(), *model.buffers())) < 1.05 * before


@among(FAMILIES, "int4 with zeros")
def test_a_patched_model_compiles_pickles_and_moves(name, saved):
    model = load(saved(name))
    twt.patch(model)
    expected, state = model(TOKENS).logits, model.state_dict()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for one in (compiled, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(one(TOKENS, use_cache=False).logits, expected)

    quantized = set(state) - set(dict(model.named_parameters(remove_duplicate=False)))
    nn.Module.half(model)
    assert_same_bits(*({key: one[key] for key in quantized} for one in (model.state_dict(), state)))
    assert_near(model(TOKENS).logits, expected.float())
    model.to("meta", torch.bfloat16)
    assert model(TOKENS.to("meta")).logits.shape == expected.shape
    assert all(x.is_meta for x in model.state_dict().values())
    model.load_state_dict(state, assign=True)
    assert_same_bits(model.state_dict(), state)


@among([*FAMILIES, "nvfp4"], "int4 with zeros")
def test_load_state_dict_takes_the_checkpoints_format(name, saved):
    model = load(saved(name))
    twt.patch(model)
    state, before = model.state_dict(), model(TOKENS).logits
    key = next(key for key in state if key.endswith(("_scale", "_scale_inv", "_scales")) and "down" in key)
    changed = {key: state[key].view(torch.uint8).flip(0).view(state[key].dtype)}
    assert len(model.load_state_dict(changed, strict=False).missing_keys) == len(state) - 1
    assert_same_bits(model.state_dict(), state | changed)
    assert not torch.equal(model(TOKENS).logits, before)
    model.load_state_dict(state)
    assert torch.equal(model(TOKENS).logits, before)
    with pytest.raises(RuntimeError, match=rf"{key.rpartition('.')[2]} is \(1,.*it must be"):
        model.load_state_dict(state | {key: state[key][:1]})


@among(FAMILIES, "mxfp4 experts")
def test_gradients_pass_through_quantised_layers(name, saved):
    model, reference = load(saved(name)), twin(saved(name))
    twt.patch(model.train())
    with torch.enable_grad():
        for one in (model, reference):
            one(TOKENS, labels=TOKENS).loss.backward()
    assert_near(*(one.get_input_embeddings().weight.grad for one in (model, reference)))


def test_the_fp8_layers_of_optimized_inference(saved, tmp_path, monkeypatch):
    kind = transformers.quantizers.quantizer_compressed_tensors.CompressedTensorsHfQuantizer
    monkeypatch.setattr(kind, "validate_environment", lambda self, **_: setattr(self, "use_fp8_kernel", True))
    model = load(saved("fp8 by rows"))
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "CompressedTensorsFP8Linear"
    model.save_pretrained(tmp_path / "unpatched")
    assert not twt.patch(model).left
    model.save_pretrained(tmp_path / "patched")
    assert_same_bits(tensors_in(tmp_path / "patched"), tensors_in(tmp_path / "unpatched"))
    monkeypatch.undo()
    assert_near(model(TOKENS).logits, twin(saved("fp8 by rows"))(TOKENS).logits)


def test_a_layer_gives_its_values_to_a_model_that_asks_or_is_widened(saved):
    model, reference = load(saved("int4")), twin(saved("int4"))
    twt.patch(model)
    ours, theirs = (one.model.layers[0].mlp.up_proj for one in (model, reference))
    assert torch.equal(ours.weight.float(), theirs.weight)
    x = torch.randn(2, 128)
    assert_near(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("name", "options", "prepare", "reason"),
    [
        ("partly int8", {}, lambda model: model, "its weights are int8"),
        pytest.param(
            "int4",
            {"dtype": torch.float32},
            lambda model: model,
            "is torch.float32",
            marks=pytest.mark.exhaustive,
        ),
        ("int4", {}, lambda model: model.model, "the model that would decompress it"),
        ("int4", {}, lambda model: (model, model(TOKENS))[0], "patch before the first forward"),
    ],
)
def test_compressed_layers_that_are_left_still_run(name, options, prepare, reason, saved):
    model = load(saved(name), **options)
    report = twt.patch(prepare(model))
    reasons = [why for module, why in report.left.items() if module.endswith("_proj")]
    assert len(reasons) == 7 and all(reason in why for why in reasons)
    assert_near(model(TOKENS).logits, load(saved(name), **options)(TOKENS).logits.float())
    assert model.config.quantization_config.quantization_config.quantization_status == "decompressed"


@pytest.mark.parametrize("name", ["fp8 experts", "mxfp4 experts"])
def test_experts_false_gives_quantised_experts_back(name, saved):
    model = load(saved(name))
    mlp, before = model.model.layers[0].mlp, own_state(model)
    kinds = type(mlp), type(mlp.experts)
    twt.patch(model)
    assert twt.patch(model, experts=False).left == {"model.layers.0.mlp.experts": "experts=False"}
    assert (type(mlp), type(mlp.experts)) == kinds
    assert_same_bits(own_state(model), before)


@pytest.mark.parametrize("name", FAMILIES)
def test_unpatch_gives_back_what_was_loaded(name, saved):
    model, untouched = load(saved(name)), load(saved(name))
    twt.patch(model)
    twt.unpatch(model)
    assert_same_bits(own_state(model), own_state(untouched))
    for ours, theirs in zip(model.modules(), untouched.modules(), strict=True):
        assert type(ours) is type(theirs) and sorted(dir(ours)) == sorted(dir(theirs))
    if "experts" not in name:  # whose own kernels need a GPU
        assert torch.equal(model(TOKENS).logits, untouched(TOKENS).logits)


def test_a_model_that_accelerate_has_spread_out(saved):
    from accelerate import dispatch_model

    model, expected = load(saved("int4")), twin(saved("int4"))(TOKENS).logits
    dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert not twt.patch(model).left
    with Products() as products:
        assert_near(model(TOKENS).logits, expected)
    assert products.ours["gated_linear"] == 1 and not products.theirs
    twt.unpatch(model)
    layer = model.model.layers[0].mlp.up_proj
    assert layer._old_forward.__code__.co_name == "quantized_forward" and layer.forward.func


def fp8_experts(inner, **settings):
    config = transformers.Qwen3MoeConfig(hidden_size=128, moe_intermediate_size=inner, num_experts=2)
    experts = checkpoints.finegrained_fp8.FP8Experts(config, **{"block_size": (128, 128)} | settings)
    for x in experts.parameters():
        x.view(torch.uint8).random_(120, 124) if x.dtype != torch.int8 else x.random_()
    return experts


def test_the_fp4_experts_of_deepseek():
    experts = fp8_experts(32, expert_dtype="fp4", scale_fmt="ue8m0")
    state, x = experts.state_dict(), torch.randn(1, 128).bfloat16()
    decode = checkpoints.finegrained_fp8.Fp8Dequantize(None)._dequantize_one
    up, down = (
        decode(state[key], state[f"{key}_scale_inv"])[1].float() for key in ("gate_up_proj", "down_proj")
    )
    assert twt.patch(experts).replaced == {"": "moe, of mxfp4 weights"}
    expected = experts._apply_gate(x.float() @ up.T) @ down.T
    assert_near(experts(x, torch.tensor([[1]]), torch.ones(1, 1)), expected)
    assert_same_bits(experts.state_dict(), state)


def test_fp8_blocks_that_ours_are_not_are_left():
    assert "blocks are 64x64" in twt.patch(fp8_experts(128, block_size=(64, 64))).left[""]
    assert "spans gate and up" in twt.patch(fp8_experts(96)).left[""]
    assert "meta device" in twt.patch(fp8_experts(128).to("meta")).left[""]


@pytest.mark.exhaustive
def test_smollm2_in_int4(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    checkpoints.save_compressed(model, tmp_path, scheme_of("W4A16", group_size=64))
    model = load(tmp_path)
    report = twt.patch(model)
    assert not report.left and list(report.replaced.values()).count("linear, of int4 weights") == 7 * 30
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    with Products() as products:
        tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    assert not products.theirs and products.ours["gated_linear"] == 4 * 30
    assert torch.equal(tokens, twin(tmp_path).generate(**inputs, max_new_tokens=4, do_sample=False))
