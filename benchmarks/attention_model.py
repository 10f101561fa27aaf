"""Compares attention's cost model with published latencies of causal bfloat16 prefill.

The table is a gzipped CSV file with the columns batch_size, isl (the length), num_heads, num_key_value_heads,
head_dim, window_size (0 for none) and latency_us.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import random
from pathlib import Path

import numpy as np

from tilewright import registry
from tilewright.dtypes import BFLOAT16
from tilewright.hardware import ARCHS, Gpu, gpu_named
from tilewright.ops.attention.row import AttentionRow

SHAPES = 2000
LONG_SECONDS = 200e-6


def read_table(path: Path) -> list[tuple[AttentionRow, float]]:
    with gzip.open(path, "rt") as file:
        rows = [row for row in csv.DictReader(file) if int(row["isl"]) > 1 and int(row["head_dim"]) <= 128]
    return [
        (
            AttentionRow(
                dtype=BFLOAT16,
                batch=int(row["batch_size"]),
                heads_q=int(row["num_heads"]),
                heads_kv=int(row["num_key_value_heads"]),
                seq_q=int(row["isl"]),
                seq_k=int(row["isl"]),
                head_dim=int(row["head_dim"]),
                causal=True,
                window=int(row["window_size"]) or None,
            ),
            float(row["latency_us"]) * 1e-6,
        )
        for row in random.Random(0).sample(rows, SHAPES)
    ]


def modelled_seconds(row: AttentionRow, gpu: Gpu) -> float:
    arch = next(arch for arch in ARCHS.values() if arch.capability == gpu.capability)
    kernels = (group[0] for group in registry.spaces()["attention"].baseline(arch))
    (problem,) = row.call().lower().problems
    return min(kernel.cost(problem, gpu).seconds for kernel in kernels if not kernel.refusal(problem, gpu))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--gpu", default="b200")
    options = parser.parse_args()
    gpu, table = gpu_named(options.gpu), read_table(options.table)

    kinds: dict[str, list[float]] = {}
    for row, seconds in table:
        long_kind = "windowed" if row.window else f"D = {row.head_dim}"
        kind = f"200 us or more, {long_kind}" if seconds >= LONG_SECONDS else "under 200 us"
        kinds.setdefault(kind, []).append(modelled_seconds(row, gpu) / seconds)
    print(f"modelled time over the table's, on {gpu.name}")
    for kind, ratios in sorted(kinds.items()):
        low, median, high = np.quantile(ratios, (0.1, 0.5, 0.9))
        print(f"  {kind:<26}{len(ratios):5} shapes: median {median:.2f}, 80% within {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
