"""Compares the modelled time of tw.moe with published latencies of other libraries. Nothing is fitted.

The table is a CSV file, gzipped or not, in the form of aiconfigurator's. Its bfloat16 layers count if they
have balanced ids and all experts on one GPU, each with the best time of any library.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright import registry
from tilewright.core.kernel import Kernel
from tilewright.core.layout import Layout
from tilewright.dtypes import BFLOAT16, FLOAT32, INT32
from tilewright.hardware import ARCHS, Gpu, gpu_named
from tilewright.ops.grouped_matmul.moe import MOE

# Of an expert's mean rows. In the first, balanced ids reach more experts than the model's uniform ones.
REGIMES = ((0, 4), (4, 128), (128, math.inf))


class Layer(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    k: int
    inner: int

    def modelled_seconds(self, kernels: Sequence[Kernel[Any]], gpu: Gpu) -> float:
        tokens, top_k, experts, k, inner = self
        arrays = (tokens, k), (experts, 2 * inner, k), (experts, k, inner)
        routing = (Layout.dense(dtype, (tokens, top_k)) for dtype in (INT32, FLOAT32))
        call = MOE.describe(*(Layout.dense(BFLOAT16, shape) for shape in arrays), *routing)
        return sum(
            min(one.cost(problem, gpu).seconds for one in kernels if one.refusal(problem, gpu) is None)
            for problem in call.lower().problems
        )


def read_table(path: Path) -> dict[Layer, float]:
    best: dict[Layer, float] = {}
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        for row in csv.DictReader(file):
            if (row["moe_dtype"], row["distribution"], row["moe_ep_size"]) == ("bfloat16", "balanced", "1"):
                sizes = [int(row[name]) for name in ("num_tokens", "topk", "num_experts", "hidden_size")]
                layer = Layer._make([*sizes, int(row["inter_size"]) // int(row["moe_tp_size"])])
                best[layer] = min(best.get(layer, math.inf), float(row["latency_us"]) * 1e-6)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--gpu", default="b200")
    options = parser.parse_args()
    gpu, timed = gpu_named(options.gpu), read_table(options.table)

    kernels = [group[0] for group in registry.spaces()["grouped_matmul"].baseline(ARCHS[gpu.target])]
    ratios = np.array([layer.modelled_seconds(kernels, gpu) / seconds for layer, seconds in timed.items()])
    rows = np.array([layer.tokens * layer.top_k / layer.experts for layer in timed])
    print(f"modelled, over the time of other libraries on {gpu.name}")
    for fewest, most in REGIMES:
        chosen = ratios[(fewest <= rows) & (rows < most)]
        if not len(chosen):
            print(f"  {fewest} to {most} rows an expert: the table has no such layer")
            continue
        low, median, high = np.quantile(chosen, [0.1, 0.5, 0.9])
        print(
            f"  {fewest} to {most} rows an expert, {len(chosen)} layers: "
            f"median {median:.2f}, 10th to 90th percentile {low:.2f} to {high:.2f}"
        )


if __name__ == "__main__":
    main()
