"""Routings for the tests of grouped_matmul and moe, and the variants to try them on."""

import contextlib

import numpy as np

from emulator.api import SCHEDULES, hooks
from tilewright.runtime import library

ROUTERS = ("uniform", "skewed", "invalid")


def draw_ids(rng, router, shape, experts):
    if router == "skewed":
        return rng.permutation(experts)[np.minimum(rng.geometric(0.6, shape), experts) - 1]
    ids = rng.integers(experts, size=shape)
    if router == "invalid":
        strays = rng.choice([-1, experts, 1024, 2**31 - 1, -(2**31)], shape)
        ids = np.where(rng.random(shape) < 0.4, strays, ids)
    return ids


def products(x, weights, ids, bias=None):
    """In float64, for x with a row for each id."""
    result = np.zeros((*ids.shape, weights.shape[1]))
    for expert in np.intersect1d(ids, range(len(weights))):
        result[ids == expert] = x[ids == expert] @ weights[expert].T + (0 if bias is None else bias[expert])
    return result


def matmul_variants(device, dtype):
    return [
        variant
        for variant in library.shipped().variants_on(device).values()
        if variant.kernel.op == "grouped_matmul"
        and str(variant.kernel.settings.dtype) == dtype
        and variant.kernel.shared_bytes <= device.gpu.shared_bytes
    ]


def under_every_schedule(compute):
    """The values of the tensor that `compute` gives, which must have the same bits each time."""
    results = []
    for schedule in SCHEDULES:
        with hooks().options(schedule=schedule) if hooks() else contextlib.nullcontext():
            results.append(compute().numpy())
    assert len({result.tobytes() for result in results}) == 1
    return results[0].astype(np.float64)
