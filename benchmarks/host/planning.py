"""The first call of a new shape. Run as a module, it times them on the process's first GPU."""

from __future__ import annotations

import gc
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from unittest import mock

import tilewright as tw
from benchmarks.host.figure import Figure
from emulator.api import environment
from generator import ROOT
from tilewright.hardware import tuning_target
from tilewright.runtime import dispatch, library
from tilewright.runtime.launch_plan import plan_for_range
from tilewright.runtime.plan_cache import CACHED_RANGES

SHAPES, ROUNDS = 100, 10
STEPS, MOST_ROWS = 5000, 8192
WEIGHTS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # a layer of Llama-3.1-8B


def figures() -> Iterator[Figure]:
    """The first call, with out=, of 100 new bfloat16 shapes, with kernels loaded (timed on this CPU)"""
    shipped = library.shipped()
    for op, arch in itertools.product(OPS, shipped.archs):
        env = environment(gpus=tuning_target(arch).name, execute=0)
        command = [sys.executable, "-m", __name__, op]
        rounds = [json.loads(subprocess.check_output(command, env=env, cwd=ROOT)) for _ in range(ROUNDS)]
        by_shape = [min(times) for times in zip(*rounds, strict=True)]
        subject = f"{op} on {arch}, {len(shipped.variants(arch))} variants: median, 95th percentile, worst"
        # The worst is a shape that is the first to need some kind of kernel, whose arguments it lays out.
        typical, high = statistics.median(by_shape), statistics.quantiles(by_shape, n=20)[-1]
        value = f"{typical:.2f}, {high:.2f}, {max(by_shape):.2f} ms"
        yield Figure(subject, value, "95% under 1 ms", high < 1)
    command = [sys.executable, "-m", __name__, "serving"]
    env = environment(gpus="h100", execute=0)
    planned, mean, collection = json.loads(subprocess.check_output(command, env=env, cwd=ROOT))
    subject = f"{STEPS} steps with m from 1 to {MOST_ROWS}, over {len(WEIGHTS)} weights"
    yield Figure(f"{subject}: calls planned", f"{planned:.1%}", "under 5%", planned < 0.05)
    yield Figure("the same: mean time of a call, with the collector on", f"{mean:.3g} us")
    yield Figure(
        "what full caches add to a garbage collection", f"{collection:.2g} ms", "under 10 ms", collection < 10
    )


def first_linear_milliseconds(m: int, n: int, k: int) -> float:
    x, weight, out = (tw.empty(shape, "bfloat16") for shape in ((m, k), (n, k), (m, n)))
    started = time.perf_counter()
    tw.linear(x, weight, out=out)
    return (time.perf_counter() - started) * 1e3


def time_linear(rng: random.Random) -> list[float]:
    shapes = {
        (int(2 ** rng.uniform(0, 14)), *(64 * rng.randint(4, 256) for _ in "nk")) for _ in range(SHAPES)
    }
    # A kernel works out its own sizes when it is first considered, and its arguments when first chosen.
    for m, n in itertools.product((1, 100, 5000), (520, 4104)):
        first_linear_milliseconds(m, n, 4104)
    return [first_linear_milliseconds(*shape) for shape in sorted(shapes)]


def first_conv2d_milliseconds(batch: int, side: int, channels: int, filters: int, last: bool) -> float:
    def images(count: int, depth: int, size: int) -> tw.Tensor:
        if last:
            return tw.empty((count, size, size, depth), "bfloat16").transpose(0, 3, 1, 2)
        return tw.empty((count, depth, size, size), "bfloat16")

    x, weight, out = images(batch, channels, side), images(filters, channels, 3), images(batch, filters, side)
    started = time.perf_counter()
    tw.conv2d(x, weight, padding=1, out=out)
    return (time.perf_counter() - started) * 1e3


def time_conv2d(rng: random.Random) -> list[float]:
    """Half are NCHW, which takes two more launches."""

    def depth() -> int:
        return 32 * rng.randint(1, 32)

    shapes = {
        (int(2 ** rng.uniform(0, 7)), rng.randint(7, 112), depth(), depth(), last)
        for last in (False, True) * (SHAPES // 2)
    }
    for batch, filters in itertools.product((1, 16, 200), (56, 520)):
        first_conv2d_milliseconds(batch, 14, 264, filters, last=False)
    return [first_conv2d_milliseconds(*shape) for shape in sorted(shapes)]


def serve(rng: random.Random) -> list[float]:
    """The share of calls that are planned, their mean microseconds, and the caches' part of a collection."""
    layers = [
        [tw.empty(shape, "bfloat16") for shape in ((MOST_ROWS, k), (n, k), (MOST_ROWS, n))]
        for n, k in WEIGHTS
    ]

    def seconds_for(m: int, layer: list[tw.Tensor], n: int | None = None) -> float:
        x, weight, out = layer[0][:m], layer[1][:n], layer[2][:m, :n]
        started = time.perf_counter()
        tw.linear(x, weight, out=out)
        return time.perf_counter() - started

    def collection_seconds() -> float:
        return min(timeit.repeat(gc.collect, number=1))

    seconds_for(1, layers[0])
    when_empty = collection_seconds()
    # A mock would keep each call's arguments alive.
    plans = itertools.count()
    with mock.patch.object(dispatch, "plan_for_range", lambda *call: (next(plans), plan_for_range(*call))[1]):
        times = [seconds_for(m, one) for m in rng.choices(range(1, MOST_ROWS + 1), k=STEPS) for one in layers]
    planned, mean = next(plans) / len(times), statistics.fmean(times)
    del times
    for index in range(CACHED_RANGES):
        seconds_for(17 + index % 64 * 16, layers[0], n=64 + index // 64 * 64)
    return [planned, mean * 1e6, (collection_seconds() - when_empty) * 1e3]


OPS = {"linear": time_linear, "conv2d": time_conv2d}


def main() -> None:
    tw.preload()
    if sys.argv[1] in OPS:
        gc.disable()  # as timeit does: a full collection would be charged to whichever call it fell in
    print(json.dumps(OPS.get(sys.argv[1], serve)(random.Random(0))))


if __name__ == "__main__":
    main()
