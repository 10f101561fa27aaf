"""Runs layers of real models at full size, and compares every element with float64."""

import sys

import numpy as np

import tilewright as tw
from tilewright.runtime.cuda.device import get_device

# Name, dtype, m, n, k, and whether the weight is stored [n, k], as torch.nn.Linear stores it.
LAYERS = [
    ("GPT-2 prefill, attention output", "float16", 8192, 768, 768, False),
    ("Llama-3.1-8B decode, attention output", "bfloat16", 16, 4096, 4096, True),
    ("ViT-B/16, first MLP layer", "float16", 197, 3072, 768, True),
]
ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def run_layer(name: str, dtype: str, m: int, n: int, k: int, transposed: bool) -> bool:
    random = np.random.default_rng(0)
    x = tw.asarray(random.standard_normal((m, k)), dtype)
    weight = tw.asarray(random.standard_normal((n, k) if transposed else (k, n)), dtype)
    b = weight.T if transposed else weight

    plan = tw.plan(tw.matmul, x, b)
    result = plan(x, b).numpy().astype(np.float64)

    exact = x.numpy().astype(np.float64) @ b.numpy().astype(np.float64)
    error = np.abs(result - exact).max() / np.abs(exact).max()
    right = bool(error <= 1.05 * ROUNDING[dtype])
    print(f"\n{name}: {m} x {n} x {k}, {dtype}")
    print(f"  variant  {', '.join(plan.kernels)}")
    print(f"  error    {error:.1e} of the largest value; rounding alone allows {ROUNDING[dtype]:.1e}")
    print(f"  {'right' if right else 'WRONG'}", flush=True)
    return right


def main() -> int:
    device = get_device(0).name
    if "emulated" in device:
        print(f"Running on the emulator, as {device}. It checks results, and says nothing about speed.")
    else:
        print(f"Running on a GPU: {device}.")
    results = [run_layer(*layer) for layer in LAYERS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
