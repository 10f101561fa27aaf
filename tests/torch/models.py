"""Tiny random models of transformers."""

import copy

import pytest
import torch

import tilewright.torch as twt

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
MODELS = {
    "llama": DECODER | {"num_hidden_layers": 2, "tie_word_embeddings": True},
    "gpt2": SIZES | {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 2},
    "qwen3_moe": DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": DECODER | {"sliding_window": 4},
    # Sinks, a window in one layer of two, and experts with biases and a gate of their own.
    "gpt_oss": DECODER
    | {"num_hidden_layers": 2, "sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma2": DECODER
    | {
        "num_hidden_layers": 2,
        "sliding_window": 4,
        "attn_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 8,
    },
    # Keys are wider than values.
    "deepseek_v3": SIZES
    | {"num_key_value_heads": 4, "intermediate_size": 32, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
    # A window on both sides, in one layer of two.
    "modernbert": SIZES
    | {"intermediate_size": 32, "num_hidden_layers": 2, "local_attention": 2, "global_attn_every_n_layers": 2}
    | {"cls_token_id": 1, "sep_token_id": 2},
    "phi3": DECODER,
    "doge": DECODER,
    "bert": SIZES | {"intermediate_size": 32},
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4},
}
TOKENS = torch.randint(3, 64, (2, 6), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])


@torch.no_grad()
def build(kind, dtype=torch.float16, **settings):
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | tokens | settings)
    auto = (
        transformers.AutoModel if kind in ("bert", "modernbert", "t5") else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config, attn_implementation="eager").eval()
    # Large enough that a wrong mask, a lost bias or a lost sink moves the logits.
    for name, weight in model.named_parameters():
        if "norm" not in name.lower() and "ln_" not in name:
            weight.normal_(0, 0.2 if weight.dim() > 1 else 0.5)
    return model.to(dtype)


def pair(kind, **settings):
    """A patched model, and PyTorch's in float32 with the same weights."""
    model = build(kind, **settings)
    reference = copy.deepcopy(model).float()
    twt.patch(model)
    return model, reference


def assert_near(result, expected):
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=0.01 * float(expected.abs().max()))


def generate(model, mask=LEFT_PADDED, **options):
    """The tokens, and the logits that chose them, on the host."""
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "disable_compile": True,
    } | options
    tokens, mask = TOKENS.to(model.device), mask.to(model.device)
    result = model.generate(tokens, attention_mask=mask, return_dict_in_generate=True, **options)
    return result.sequences.cpu(), torch.stack(result.logits).cpu()
