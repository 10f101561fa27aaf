"""From a process's start to its first launch."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.host.figure import Figure, against_a_tenth
from emulator.environments import TRITON_PYTHON, triton_environment
from generator import ROOT

ROUNDS = 5


def figures() -> Iterator[Figure]:
    """From process start to the first launch of that matmul (timed on this CPU)"""
    cold, warm, ours = [], [], []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(_milliseconds(str(TRITON_PYTHON), "triton", cache))
            warm.append(_milliseconds(str(TRITON_PYTHON), "triton", cache))
            ours += [_milliseconds(sys.executable, "tensors", cache) for _ in range(3)]
    yield Figure("Triton with an empty cache", f"{min(cold):.0f} ms")
    yield Figure("Triton with the kernel in its cache", f"{min(warm):.0f} ms")
    yield against_a_tenth("Tilewright", min(ours), min(cold), "ms")


def _milliseconds(python: str, caller: str, triton_cache: str) -> float:
    env = {**triton_environment(execute=0), "TRITON_CACHE_DIR": triton_cache}
    # An installed package has its bytecode.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    started = time.monotonic()
    launched = subprocess.check_output(
        [python, "-m", "benchmarks.host.caller", caller], stdin=subprocess.DEVNULL, env=env, cwd=ROOT
    )
    return (float(launched) - started) * 1e3
