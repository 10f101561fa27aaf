"""Tiny random models give transformers' results through vLLM's engine, which finds us by entry point."""

import pytest
import tokenizers
import torch
import transformers
from vllm import PoolingParams, SamplingParams
from vllm.model_executor.layers.attention import Attention

from tests.vllm.cpu_engine import engine
from tilewright.vllm.metadata import TilewrightMetadataBuilder

pytestmark = pytest.mark.exhaustive

LAYERS, NEW_TOKENS = 2, 6
SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "eos_token_id": None,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
LLAMA = transformers.LlamaConfig(**SIZES, **HEADS)
GEMMA2 = transformers.Gemma2Config(
    **SIZES, **HEADS, sliding_window=8, attn_logit_softcapping=2.0, query_pre_attn_scalar=32
)
# The second prompt takes several steps, and the first decodes meanwhile.
PROMPT_LENGTHS, TOKENS_IN_A_STEP = (5, 45, 18), 24
FP8_SCALES = (0.03, 0.011)


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **options):
        rounded = [
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), FP8_SCALES, strict=True)
        ]
        return super().update(*rounded, *arguments, **options)


def saved_model(kind, config, dtype, folder):
    """In float32, with weights that `dtype` holds exactly."""
    torch.manual_seed(0)
    model = kind.from_config(config)
    if config.model_type == "gemma2":
        # Its embeddings are tied, so with equal weights here it would only repeat the prompt's last token.
        torch.nn.init.normal_(model.model.norm.weight, mean=-1)
    model.to(dtype).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(config.vocab_size)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def clear_case(model, length, margin, cache):
    """A prompt on which each best token leads by `margin`, with those tokens and their log-probabilities."""
    for _ in range(500):
        prompt = torch.randint(1, SIZES["vocab_size"], (1, length))
        result = model.generate(
            prompt,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            cache=cache(),
            output_logits=True,
            return_dict_in_generate=True,
        )
        best, tokens = torch.cat(result.logits).log_softmax(-1).topk(2)
        if (best[:, 0] - best[:, 1]).min() > margin:
            return prompt[0].tolist(), tokens[:, 0].tolist(), best[:, 0].tolist()
    raise AssertionError(f"no prompt of {length} tokens has a margin of {margin}")


def set_fp8_scales(model):
    for layer in model.modules():
        if isinstance(layer, Attention):
            for buffer, scale in zip((layer._k_scale, layer._v_scale), FP8_SCALES, strict=True):
                buffer.fill_(scale)


@pytest.fixture
def steps(monkeypatch):
    """For each batch that the engine has built, each sequence's queries and keys."""
    seen, build = [], TilewrightMetadataBuilder.build

    def build_and_note(*arguments, **options):
        step = build(*arguments, **options)
        seen.append(list(zip(step.query_start_loc.diff().tolist(), step.seq_lens.tolist(), strict=True)))
        return step

    monkeypatch.setattr(TilewrightMetadataBuilder, "build", build_and_note)
    return seen


def is_mixed(step):
    has_decode = any(queries == 1 < keys for queries, keys in step)
    return has_decode and any(1 < queries < keys for queries, keys in step)


def count_launches(emulator):
    """Of attention on tensor cores, and of writes to the cache."""
    launches = emulator.take_launches()
    attention = [one for one in launches if one.kernel.startswith("attention_") and one.tensor_flops]
    return len(attention), sum(one.kernel.startswith("write_kv_cache_") for one in launches)


@pytest.mark.parametrize(
    ("config", "dtype", "cache_dtype", "tolerance"),
    [
        pytest.param(LLAMA, torch.float16, "auto", 0.02, id="llama"),
        pytest.param(GEMMA2, torch.bfloat16, "auto", 0.1, id="gemma2"),
        pytest.param(LLAMA, torch.float16, "fp8", 0.08, id="llama-fp8"),
    ],
)
def test_a_decoder_gives_the_same_tokens(config, dtype, cache_dtype, tolerance, tmp_path, emulator, steps):
    model = saved_model(transformers.AutoModelForCausalLM, config, dtype, tmp_path)
    cache = Fp8Cache if cache_dtype == "fp8" else transformers.DynamicCache
    cases = [clear_case(model, length, 2 * tolerance, cache) for length in PROMPT_LENGTHS]

    with engine(
        tmp_path, dtype=dtype, kv_cache_dtype=cache_dtype, max_num_batched_tokens=TOKENS_IN_A_STEP
    ) as llm:
        # A 16-bit cache must not use them.
        llm.apply_model(set_fp8_scales)
        emulator.take_launches()
        steps.clear()
        sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, detokenize=False)
        results = llm.generate([{"prompt_token_ids": case[0]} for case in cases], sampling, use_tqdm=False)

    for (_, tokens, log_probabilities), result in zip(cases, results, strict=True):
        (found,) = result.outputs
        assert list(found.token_ids) == tokens
        chosen = [each[token].logprob for each, token in zip(found.logprobs, tokens, strict=True)]
        assert chosen == pytest.approx(log_probabilities, abs=tolerance)
    assert any(map(is_mixed, steps))
    attention, writes = count_launches(emulator)
    assert attention == writes >= LAYERS * NEW_TOKENS


def test_an_encoder_gives_the_same_states(tmp_path, emulator):
    config = transformers.BertConfig(**SIZES, num_attention_heads=2, max_position_embeddings=64)
    model = saved_model(transformers.AutoModel, config, torch.float16, tmp_path)
    prompts = [torch.randint(1, SIZES["vocab_size"], (length,)) for length in (5, 37, 18)]

    with engine(
        tmp_path, dtype=torch.float16, runner="pooling", pooler_config={"task": "token_embed"}
    ) as llm:
        emulator.take_launches()
        results = llm.encode(
            [{"prompt_token_ids": prompt.tolist()} for prompt in prompts],
            PoolingParams(use_activation=False),
            pooling_task="token_embed",
            use_tqdm=False,
        )

    for prompt, result in zip(prompts, results, strict=True):
        expected = model(prompt[None]).last_hidden_state[0]
        torch.testing.assert_close(result.outputs.data.float(), expected, atol=0.02, rtol=0)
    attention, writes = count_launches(emulator)
    assert attention >= LAYERS and writes == 0
