"""What a gate, an up projection and their activation write to global memory."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator

import tilewright as tw
from benchmarks.host.figure import Figure
from emulator import api
from generator import ROOT

GPUS = ("h100", "b200", "a100", "l40s", "rtx5090", "thor")
SHAPES = {"decode": (8, 1024, 1024), "prefill": (520, 2048, 128)}


def count(ordinal: int, m: int, n: int, k: int) -> tuple[float, int]:
    """The bytes written over the result's, and the launches."""
    x, weights = (tw.zeros(shape, "bfloat16", ordinal) for shape in ((m, k), (2 * n, k)))
    hooks = api.hooks()
    assert hooks
    result = tw.gated_linear(x, weights[::2], weights[1::2]).numpy()
    launches = hooks.take_launches()
    return sum(launch.global_bytes_written for launch in launches) / result.nbytes, len(launches)


def figures() -> Iterator[Figure]:
    """Bytes that gated_linear writes over its result's; unfused, it is 3 (counted by the emulator)"""
    environment = api.environment(gpus=",".join(GPUS), checks="off")
    counted = subprocess.check_output([sys.executable, "-m", __name__], env=environment, cwd=ROOT)
    for subject, (ratio, launches) in json.loads(counted).items():
        yield Figure(subject, f"{ratio:.2f}, in {launches} launch(es)", "1, in one", ratio == launches == 1)


if __name__ == "__main__":
    counts = {
        f"{gpu}, {name}": count(ordinal, *shape)
        for ordinal, gpu in enumerate(GPUS)
        for name, shape in SHAPES.items()
    }
    print(json.dumps(counts))
