"""examples/serve.py, against transformers in float32 on the CPU."""

import json
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from examples import serve  # noqa: E402
from tests.support.paths import ROOT  # noqa: E402

pytestmark = pytest.mark.usefixtures("afresh")

TINY = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "head_dim": 64,
}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "eos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
SETTINGS = {
    "llama": {"rope_parameters": LLAMA3},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
}
# The step at which each request arrives, its prompt's length, and its new tokens.
TRAFFIC = [(0, 5, 9), (1, 21, 3), (2, 1, 6), (2, 13, 5), (9, 3, 2)]


def save_tiny(kind, folder, **changes):
    config = transformers.AutoConfig.for_model(kind, **TINY | SETTINGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.detach().normal_(1, 0.3)
    model.half().save_pretrained(folder)
    return folder


def served(server, arrivals):
    """Each request's tokens; and for each step, whether it replayed a graph and who ended in it."""
    requests, steps = [], []
    while server.busy or len(requests) < len(arrivals):
        requests += [server.submit(prompt, count) for at, prompt, count in arrivals if at == len(steps)]
        running = {*server.running, *server.waiting}
        steps.append((bool(server.step()), running - {*server.running, *server.waiting}))
    return [request.tokens for request in requests], steps


def assert_greedy_tokens_match(folder, reference=None, arrivals=None):
    # With these prompts, no two best logits are as close as float16's rounding moves them, about 0.005.
    random = torch.Generator().manual_seed(3)
    arrivals = arrivals or [
        (at, torch.randint(96, [n], generator=random).tolist(), new) for at, n, new in TRAFFIC
    ]
    # Too few places and pages for all at once, so that some wait, and then reuse pages.
    server = serve.Server(serve.Model(folder, "float16"), batch=3, chunk=8, context=32, pages=4)
    tokens, steps = served(server, arrivals)
    model = transformers.AutoModelForCausalLM.from_pretrained(reference or folder, dtype=torch.float32)
    for ours, (_, prompt, count) in zip(tokens, arrivals, strict=True):
        given = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(given), "do_sample": False, "eos_token_id": []}
        assert ours == model.generate(given, max_new_tokens=count, pad_token_id=0, **options)[0].tolist()
    assert any(replayed for replayed, _ in steps) and sum(bool(ended) for _, ended in steps) > 2
    assert sorted(server.free_pages) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_tiny_models_greedy_tokens(kind, tmp_path):
    assert_greedy_tokens_match(save_tiny(kind, tmp_path))


@pytest.mark.exhaustive
def test_smollm2s_greedy_tokens():
    from huggingface_hub import snapshot_download

    folder = ROOT / snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model*"]
    )
    texts = ("The capital of France is", "Water is wet, and it boils at a temperature of", "One, two, three,")
    prompts = [Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids for text in texts]
    assert_greedy_tokens_match(folder, arrivals=list(zip((0, 1, 3), prompts, (8, 3, 6), strict=True)))


def packed(codes, order=(0, 1, 2, 3, 4, 5, 6, 7)):
    """Eight to a word, along the last axis."""
    return (codes.unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(-1).int().contiguous()


def stored_as(method, codes, zeros, scales):
    if method == "compressed-tensors":
        arrays = {
            "weight_packed": packed(codes),
            "weight_zero_point": packed(zeros.T).T,
            "weight_scale": scales,
        }
        return arrays | {"weight_shape": torch.tensor(codes.shape)}
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": packed(codes.T, order), "qzeros": packed(zeros.T, order), "scales": scales.T}
    groups = (torch.arange(codes.shape[1]) // 32).int()
    return {"qweight": packed(codes).T, "qzeros": packed(zeros.T - 1), "scales": scales.T, "g_idx": groups}


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("qwen3_moe", "compressed-tensors"),
        pytest.param("llama", "awq", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", "gptq", marks=pytest.mark.exhaustive),
    ],
)
def test_an_int4_models_greedy_tokens(kind, method, tmp_path):
    """The reference has the same weights, decoded."""
    decoded, folder = save_tiny(kind, tmp_path / "decoded"), tmp_path
    weights, stored = load_file(decoded / "model.safetensors"), {}
    for name, weight in weights.items():
        if not name.endswith("_proj.weight"):
            stored[name] = weight
            continue
        groups = (len(weight), weight.shape[1] // 32)
        codes, zeros, scales = (
            torch.randint(16, weight.shape),
            torch.randint(7, 9, groups),
            torch.randint(4, 9, groups) / 256,
        )
        weight.copy_((codes - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1))
        for part, array in stored_as(method, codes, zeros, scales.half()).items():
            stored[name.removesuffix("weight") + part] = array.contiguous()
    save_file(weights, decoded / "model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors")
    settings = {"quant_method": method} | ({"format": "pack-quantized"} if "-" in method else {"bits": 4})
    config = json.loads((decoded / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    assert_greedy_tokens_match(folder, decoded)


def test_a_decode_step_is_one_graph_with_few_launches_in_a_layer(emulator, tmp_path, monkeypatch):
    """The first layer is dense, and the second has experts."""
    server = serve.Server(
        serve.Model(save_tiny("qwen3_moe", tmp_path), "float16"), batch=3, context=32, pages=4
    )
    for token in range(3):
        server.submit([token], 5)
        server.step()
    emulator.take_launches()
    monkeypatch.setattr(server, "_forward", None)
    assert server.step() == [2, 3, 4]
    names = [launch.kernel for launch in emulator.take_launches()]
    dense, with_experts, last = [at for at, name in enumerate(names) if name.startswith("rms_norm")][::2]
    print(f"launches: {with_experts - dense} in a dense layer, {last - with_experts} in one with experts")
    assert with_experts - dense <= 10 and last - with_experts <= 14


@pytest.mark.exhaustive
def test_the_command_needs_no_torch_and_times_no_emulator(emulator, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(save_tiny("qwen3", tmp_path, num_hidden_layers=1) / "tokenizer.json"))
    program = "import sys; sys.modules['torch'] = None; from examples import serve; serve.main()"
    options = ("--model", tmp_path, "--prompt", "w1 w2", "--tokens", "3", "--dtype", "float16")
    child = subprocess.run(
        [sys.executable, "-c", program, *options], cwd=ROOT, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    text, remark = child.stdout.splitlines()
    assert text.startswith("'w1 w2 w") and text.count("w") == 5 and "nothing about speed" in remark


def test_the_share_of_the_dram_limit(tmp_path):
    model = serve.Model(save_tiny("qwen3_moe", tmp_path), "float16")
    weights = {name: 2 * one.numel() for name, one in load_file(tmp_path / "model.safetensors").items()}
    experts = sum(nbytes for name, nbytes in weights.items() if "experts" in name)
    # Two tokens leave an expert idle with a chance of (6/8)^2. Each cached token has 1024 bytes.
    nbytes = sum(weights.values()) - weights["model.embed_tokens.weight"] - experts * 9 / 16 + 30 * 1024
    said = serve.speed(model, [([10, 20], 0.5)] * 2, "a GPU", bandwidth=8 * nbytes)
    assert model.decode_bytes([10, 20]) == pytest.approx(nbytes, rel=1e-3)
    assert "4 tokens a second" in said and "25% of the DRAM limit" in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "would ignore model.layers.0.self_attn.k_proj.bias"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type is 'linear'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({}, "a prompt of 2 tokens and 2047 new ones.*2048"),
    ],
)
def test_what_it_would_get_wrong_is_refused(changes, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        serve.Server(serve.Model(save_tiny("llama", tmp_path, **changes), "float16")).submit([1, 2], 2047)
