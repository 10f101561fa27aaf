"""Generates text with a pretrained model on Tilewright's kernels, and compares it with PyTorch's own."""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw
import tilewright.torch
from tilewright.runtime.cuda.device import get_device

# Rounding differs in the last bit of each layer, so two right runs differ by about as much as either errs.
ALLOWED_ERROR_RATIO = 2
PRODUCT = re.compile(
    r"_*(grouped_|scaled_)?(add|badd)?(b?mm|mv|v?dot|matmul|linear|einsum)_?$|.*(attention|conv)"
)


class Products(TorchDispatchMode):  # type: ignore[misc]
    """Counts our ops, and every matmul, attention and convolution of PyTorch's."""

    def __init__(self) -> None:
        super().__init__()
        self.ours: Counter[str] = Counter()
        self.theirs: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "tilewright":
            self.ours[name] += 1
        elif PRODUCT.match(name):
            self.theirs[name] += 1
        return op(*arguments, **(keywords or {}))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--host", action="store_true", help="keep tensors on the host, as the emulator needs")
    return parser.parse_args()


def generate(model: Any, inputs: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The greedy tokens, prompt included, and the logits that chose each new one."""
    result = model.generate(
        **inputs,
        max_new_tokens=tokens,
        do_sample=False,
        cache_implementation="static",
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences[0], torch.cat(result.logits)


def main() -> int:
    options = parse_arguments()
    transformers.logging.disable_progress_bar()
    gpu = get_device(0).name
    place = "cuda" if not options.host and torch.cuda.is_available() else "cpu"
    print(f"Running on {gpu}, with PyTorch's tensors on {place}.")
    if "emulated" in gpu:
        print("The emulator checks results, and says nothing about speed.")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    inputs = tokenizer(options.prompt, return_tensors="pt").to(place)
    dtype = getattr(torch, options.dtype)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(place)
    with Products() as before:
        their_tokens, their_logits = generate(model, inputs, options.tokens)

    print(tilewright.torch.patch(model), flush=True)
    with Products() as after:
        our_tokens, our_logits = generate(model, inputs, options.tokens)

    exact_model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(place)
    errors = []
    for name, tokens, logits, products in (
        ("PyTorch", their_tokens, their_logits, before),
        ("Tilewright", our_tokens, our_logits, after),
    ):
        with torch.no_grad():
            exact = exact_model(tokens[None, :-1]).logits[0, -len(logits) :]
        error = (logits - exact).abs()
        errors.append(float(error.square().mean().sqrt()))
        print(f"\n{name}: {tokenizer.decode(tokens)!r}")
        print(f"  logits against float32: rms error {errors[-1]:.2g}, largest {error.max():.2g}")
        print(f"  calls of our ops: {dict(products.ours)}; of PyTorch's: {dict(products.theirs)}")

    checks = {
        "the greedy tokens are PyTorch's": torch.equal(our_tokens, their_tokens),
        f"the logits err at most {ALLOWED_ERROR_RATIO}x as much": errors[1]
        <= ALLOWED_ERROR_RATIO * errors[0],
        "every matmul and attention ran on our kernels": bool(after.ours) and not after.theirs,
    }
    print("", *(f"{'yes' if holds else 'NO ':<4}{claim}" for claim, holds in checks.items()), sep="\n")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tw.Error as error:
        sys.exit(f"tilewright: {error}")
