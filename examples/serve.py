"""Serves a Llama or Qwen3 checkpoint with continuous batching, on Tilewright's kernels and with no PyTorch.

A step holds one chunk of a prompt and the next token of every other request. A step with no prompt is
replayed as a CUDA graph. The host looks up the embeddings, and takes the largest logit.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np
from cuda.bindings import driver as cu
from safetensors import safe_open
from tokenizers import Tokenizer

import tilewright as tw
from tilewright.runtime.cuda.device import get_device

PAGE_SIZE = 16
PROMPTS = ("The capital of France is", "Water boils at a temperature of", "One, two, three,")
# By quant_method: a weight's arrays, and their axis of output channels.
INT4_FORMATS = {
    "compressed-tensors": (("weight_packed", "weight_scale", "weight_zero_point"), 0),
    "awq": (("qweight", "qzeros", "scales"), 1),
    "gptq": (("qweight", "qzeros", "scales"), 1),
}


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(f"serve: {message}")


def checked(returned: tuple[Any, ...]) -> Any:
    """cuda-python returns a status, and then any result."""
    require(returned[0] == cu.CUresult.CUDA_SUCCESS, f"the driver answered {returned[0].name}")
    return returned[-1]


class Checkpoint:
    """Reads safetensors files, and keeps track of the arrays that nobody has asked for."""

    def __init__(self, folder: Path, config: dict[str, Any], dtype: str) -> None:
        files = [safe_open(path, "numpy") for path in sorted(folder.glob("*.safetensors"))]
        self.unread = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.dtype, self.quantization = dtype, config.get("quantization_config") or {}

    def read(self, name: str) -> Any:
        require(name in self.unread, f"the checkpoint has no {name}")
        return self.unread.pop(name).get_tensor(name)

    def vector(self, name: str) -> tw.Tensor:
        return tw.asarray(self.read(f"{name}.weight"), self.dtype)

    def weight(self, prefix: str, *names: str, experts: int = 0) -> Any:
        """The named linear layers as one, whose outputs lie side by side; with `experts`, one for each."""
        prefixes = [f"{prefix}experts.{index}." for index in range(experts)] or [prefix]

        def joined(part: str, axis: int = 0) -> Any:
            each = [
                np.concatenate([self.read(f"{p}{name}.{part}") for name in names], axis) for p in prefixes
            ]
            return np.stack(each) if experts else each[0]

        first, settings = prefixes[0] + names[0], self.quantization
        if not settings or f"{first}.weight" in self.unread:
            weight = joined("weight")
            require(weight.itemsize > 1, f"{first} is {weight.dtype}; it must be 16-bit, float32 or int4")
            return tw.asarray(weight, self.dtype)
        method = settings["quant_method"]
        is_int4 = settings.get("bits") == 4 or settings.get("format") == "pack-quantized"
        require(method in INT4_FORMATS and is_int4, f"this {method} is not int4 of {', '.join(INT4_FORMATS)}")
        require(not settings.get("desc_act"), "desc_act reorders the inputs, which the kernels cannot")
        parts, axis = INT4_FORMATS[method]
        arrays = [joined(part, axis) for part in parts if f"{first}.{part}" in self.unread]
        options = {"v2": True} if settings.get("checkpoint_format") == "gptq_v2" else {}
        return getattr(tw.QuantizedWeight, f"from_{method.replace('-', '_')}")(*arrays, **options)


def rotary_table(config: dict[str, Any], head_dim: int, positions: int) -> tw.Tensor:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta, kind = (config | rope).get("rope_theta", 1e4), rope.get("rope_type", rope.get("type", "default"))
    require(kind in ("default", "llama3"), f"rope_type is {kind!r}; it must be 'default' or 'llama3'")
    speeds = float(theta) ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "llama3":  # channels that turn only a few times in the original context are slowed down
        turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
        speeds *= np.interp(
            turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1)
        )
    angles = np.outer(np.arange(positions), speeds)
    return tw.asarray(np.hstack([np.cos(angles), np.sin(angles)]), "float32")


class Model:
    """The weights, on the GPU."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self.config = config = json.loads((folder / "config.json").read_text())
        kind, self.dtype = config["model_type"], dtype
        require(kind in ("llama", "qwen3", "qwen3_moe"), f"model_type is {kind!r}, not Llama's or Qwen3's")
        require(config["hidden_act"] == "silu", f"hidden_act is {config['hidden_act']!r}; it must be 'silu'")
        require(not config.get("use_sliding_window"), "use_sliding_window is true; it must be false")
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.experts = config.get("num_experts") or config.get("num_local_experts") or 0

        files = Checkpoint(folder, config, dtype)
        self.embeddings = files.read("model.embed_tokens.weight").astype(dtype)
        self.layers = [self._layer(files, f"model.layers.{i}.") for i in range(config["num_hidden_layers"])]
        self.norm = files.vector("model.norm")
        has_head = any(name.startswith("lm_head.") for name in files.unread)
        self.head = files.weight("", "lm_head") if has_head else tw.asarray(self.embeddings)
        unused = [
            name for name in files.unread if not name.endswith((".weight_shape", ".g_idx", ".inv_freq"))
        ]
        require(not unused, f"this example would ignore {', '.join(unused[:3])}")

    def _layer(self, files: Checkpoint, prefix: str) -> dict[str, Any]:
        attention, mlp = f"{prefix}self_attn.", f"{prefix}mlp."
        layer = {
            "norm": files.vector(f"{prefix}input_layernorm"),
            "qkv": files.weight(attention, "q_proj", "k_proj", "v_proj"),
            "o": files.weight(attention, "o_proj"),
            "mlp_norm": files.vector(f"{prefix}post_attention_layernorm"),
        }
        if self.config["model_type"] != "llama":
            layer |= {name: files.vector(attention + name) for name in ("q_norm", "k_norm")}
        if not any(name.startswith(f"{mlp}gate.") for name in files.unread):
            return layer | {name: files.weight(mlp, f"{name}_proj") for name in ("gate", "up", "down")}
        return layer | {
            "router": files.weight(mlp, "gate"),
            "gate_up": files.weight(mlp, "gate_proj", "up_proj", experts=self.experts),
            "down": files.weight(mlp, "down_proj", experts=self.experts),
        }

    def decode_bytes(self, lengths: Sequence[int]) -> float:
        """What a decode step must read, if its tokens choose their experts at random."""
        idle = (1 - self.config["num_experts_per_tok"] / self.experts) ** len(lengths) if self.experts else 0
        weights = [self.head, *(weight for layer in self.layers for weight in layer.values())]
        sizes = (2 * np.prod(one.shape) if isinstance(one, tw.Tensor) else one.nbytes for one in weights)
        read = sum(
            size * (1 - idle * (len(one.shape) == 3)) for size, one in zip(sizes, weights, strict=True)
        )
        return float(read + sum(lengths) * len(self.layers) * 2 * self.kv_heads * self.head_dim * 2)


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what is generated
    limit: int  # of both together
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the tokens


class Server:
    """Call `submit` at any time, and `step` while it is `busy`."""

    def __init__(
        self, model: Model, batch: int = 16, chunk: int = 512, context: int = 2048, pages: int = 1024
    ):
        self.model, self.batch, self.chunk, self.context = model, batch, chunk, context
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free_pages, self.pages, self.stop_tokens = list(range(pages)), pages, set[int]()
        self.graphs: dict[int, Any] = {}
        checked(cu.cuCtxSetCurrent(checked(cu.cuDevicePrimaryCtxRetain(0))))
        self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

        # A graph holds addresses, so every step works in the first rows of the same arrays.
        config, self.rows, head = model.config, chunk + batch, (model.kv_heads, model.head_dim)
        self.caches: list[Any] = [tw.empty((2, pages, PAGE_SIZE, *head), model.dtype) for _ in model.layers]
        self.cos_sin = rotary_table(config, model.head_dim, context)
        hidden, choices = [config["hidden_size"]], [config.get("num_experts_per_tok", 0)]
        shapes = [hidden, hidden, [model.heads + 2 * model.kv_heads, model.head_dim]]
        shapes += [[model.heads, model.head_dim], [config["intermediate_size"]]]
        self.arrays = [tw.empty((self.rows, *shape), model.dtype) for shape in shapes]
        routing = ([model.experts], "float32"), (choices, "int32"), (choices, "float32")
        self.arrays += [tw.empty((self.rows, *shape), dtype) for shape, dtype in routing]
        self.logits = tw.empty((batch, len(model.embeddings)), "float32")
        self.indices = tw.empty(2 * self.rows + 1 + batch * (2 + -(-context // PAGE_SIZE)), "int32")

    def _split(self, indices: Any, tokens: int, sequences: int) -> list[Any]:
        """Positions, slots, starts, lengths and the page table lie in one array, so one copy brings them."""
        each = indices[2 * self.rows + 1 + self.batch :].reshape(self.batch, -1)[:sequences]
        starts = indices[2 * self.rows :][: sequences + 1]
        return [indices[:tokens], indices[self.rows :][:tokens], starts, each[:, 0], each[:, 1:]]

    def _forward(self, tokens: int, sequences: int) -> Iterator[partial[Any]]:
        """A step's calls. Only its last `sequences` rows need logits, since any prompt comes first."""
        model, eps = self.model, self.model.config["rms_norm_eps"]
        positions, slots, starts, lengths, table = self._split(self.indices, tokens, sequences)
        x, normed, qkv, attended, inner, router_logits, ids, weights = (one[:tokens] for one in self.arrays)
        q, k, v = qkv[:, : model.heads], qkv[:, model.heads : -model.kv_heads], qkv[:, -model.kv_heads :]
        pages = {"seqlens_k": lengths, "page_table": table}
        for layer, (k_cache, v_cache) in zip(model.layers, self.caches, strict=True):
            norms = {name: layer[name] for name in ("q_norm", "k_norm") if name in layer}
            cache = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
            yield partial(tw.rms_norm, x, layer["norm"], eps=eps, out=normed)
            yield partial(tw.linear, normed, layer["qkv"], out=qkv.reshape(tokens, -1))
            yield partial(tw.rope, q, k, self.cos_sin, positions, eps=eps, **norms, **cache)
            yield partial(
                tw.varlen_attention, q, k_cache, v_cache, starts, causal=True, out=attended, **pages
            )
            yield partial(tw.linear, attended.reshape(tokens, -1), layer["o"], residual=x, out=x)
            yield partial(tw.rms_norm, x, layer["mlp_norm"], eps=eps, out=normed)
            if "router" in layer:
                routing = {"top_k": ids.shape[1], "normalize": model.config["norm_topk_prob"]}
                yield partial(tw.linear, normed, layer["router"], out_dtype="float32", out=router_logits)
                yield partial(tw.topk_routing, router_logits, out=(ids, weights), **routing)
                yield partial(
                    tw.moe, normed, layer["gate_up"], layer["down"], ids, weights, residual=x, out=x
                )
            else:
                yield partial(tw.gated_linear, normed, layer["gate"], layer["up"], out=inner)
                yield partial(tw.linear, inner, layer["down"], residual=x, out=x)
        yield partial(tw.rms_norm, x[-sequences:], model.norm, eps=eps, out=normed[:sequences])
        yield partial(
            tw.linear, normed[:sequences], model.head, out_dtype="float32", out=self.logits[:sequences]
        )

    def _capture(self, sequences: int) -> Any:
        """The plans share a workspace, so that no allocation comes between two launches."""
        calls = list(self._forward(sequences, sequences))
        plans = [tw.plan(call.func, *call.args, **call.keywords) for call in calls]
        workspace = tw.empty(max(plan.workspace_bytes for plan in plans), "uint8")
        checked(cu.cuStreamBeginCapture(self.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        for plan, call in zip(plans, calls, strict=True):
            named = {
                name: one for name, one in call.keywords.items() if not isinstance(one, str | int | float)
            }
            plan(*call.args, **named, workspace=workspace, stream=self.stream)
        return checked(cu.cuGraphInstantiate(checked(cu.cuStreamEndCapture(self.stream)), 0))

    def submit(self, prompt: Sequence[int], new_tokens: int) -> Request:
        most, request = (
            min(self.context, self.pages * PAGE_SIZE),
            Request([*prompt], len(prompt) + new_tokens),
        )
        asked = f"a prompt of {len(prompt)} tokens and {new_tokens} new ones"
        require(
            0 < len(prompt) < request.limit <= most, f"{asked}: each must be 1 or more, and {most} in all"
        )
        self.waiting.append(request)
        return request

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def _schedule(self) -> list[tuple[Request, int]]:
        """Each request, with its number of tokens. A new one takes all its pages, so none is evicted."""
        in_prefill = self.running and len(self.running[0].tokens) - self.running[0].cached > 1
        needed = -(-self.waiting[0].limit // PAGE_SIZE) if self.waiting else 0
        if 0 < needed <= len(self.free_pages) and not in_prefill and len(self.running) < self.batch:
            self.running.insert(0, request := self.waiting.popleft())
            request.pages = [self.free_pages.pop() for _ in range(needed)]
        return [(request, min(len(request.tokens) - request.cached, self.chunk)) for request in self.running]

    def _upload(self, work: list[tuple[Request, int]], tokens: int, sequences: int) -> None:
        """Padding has no slot and no keys."""
        indices = np.full(self.indices.shape, -1, np.int32)
        positions, slots, starts, lengths, table = self._split(indices, tokens, sequences)
        token_ids, starts[0] = np.zeros(tokens, int), 0
        for index, (request, count) in enumerate(work):
            rows, new = slice(starts[index], starts[index] + count), request.cached + np.arange(count)
            table[index, : len(request.pages)] = request.pages
            token_ids[rows], positions[rows] = request.tokens[request.cached :][:count], new
            slots[rows] = table[index, new // PAGE_SIZE] * PAGE_SIZE + new % PAGE_SIZE
            starts[index + 1 :], lengths[index] = rows.stop, request.cached + count
        self.indices.copy_from(indices, stream=self.stream)
        self.arrays[0][:tokens].copy_from(self.model.embeddings[token_ids], stream=self.stream)

    def step(self) -> list[int]:
        """If the step only replayed a graph, gives its sequences' lengths."""
        work = self._schedule()
        tokens, replayed = sum(count for _, count in work), []
        if tokens > len(work):
            self._upload(work, tokens, len(work))
            for call in self._forward(tokens, len(work)):
                call(stream=self.stream)
        else:
            padded = min(1 << (tokens - 1).bit_length(), self.batch)
            if padded in self.graphs:
                replayed = [len(request.tokens) for request, _ in work]
            else:
                self.graphs[padded] = self._capture(padded)
            self._upload(work, padded, padded)
            checked(cu.cuGraphLaunch(self.graphs[padded], self.stream))

        for (request, count), token in zip(work, self.logits[: len(work)].numpy().argmax(1), strict=True):
            request.cached += count
            if request.cached == len(request.tokens):
                request.tokens.append(int(token))
                if len(request.tokens) == request.limit or token in self.stop_tokens:
                    self.running.remove(request)
                    self.free_pages += request.pages
        return replayed


def speed(model: Model, steps: list[tuple[list[int], float]], gpu: str, bandwidth: float) -> str:
    """Of decode steps, each with its sequences' lengths and its seconds."""
    seconds = sum(duration for _, duration in steps)
    tokens, nbytes = (sum(count(lengths) for lengths, _ in steps) for count in (len, model.decode_bytes))
    return (
        f"Decode, timed on {gpu} with the host's work: {tokens / seconds:.0f} tokens a second. "
        f"Its modelled bytes take {nbytes / seconds / bandwidth:.0%} of the DRAM limit."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", action="append", help="one for each request")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate for each")
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="bfloat16")
    options = parser.parse_args()
    if not (folder := Path(options.model)).is_dir():
        from huggingface_hub import snapshot_download  # tokenizers installs it

        folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "model*.safetensors"]))

    tokenizer, model = Tokenizer.from_file(str(folder / "tokenizer.json")), Model(folder, options.dtype)
    server, steps = Server(model), []
    server.stop_tokens = set(np.ravel(model.config.get("eos_token_id")))
    requests = [
        server.submit(tokenizer.encode(text).ids, options.tokens) for text in options.prompt or PROMPTS
    ]
    while server.busy:
        start = time.perf_counter()
        if lengths := server.step():
            steps.append((lengths, time.perf_counter() - start))
    for request in requests:
        print(repr(tokenizer.decode(request.tokens)))
    if "emulated" in (gpu := get_device(0).gpu).product:
        print(f"This ran on {gpu.product}. The emulator checks results, and says nothing about speed.")
    elif steps:
        print(speed(model, steps, gpu.product, gpu.dram_bandwidth))


if __name__ == "__main__":
    try:
        main()
    except (tw.Error, OSError) as error:
        sys.exit(f"serve: {error}")
