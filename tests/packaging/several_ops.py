"""Runs ops on device 0, and prints the processor, the kernels and a digest of each result, as JSON."""

import hashlib
import json
import platform

import numpy as np

import tilewright as tw

random, kernels, digests = np.random.default_rng(0), set(), []


def whole(*shape, dtype="bfloat16", low=-2, high=3):
    return tw.asarray(random.integers(low, high, shape), dtype)


def run(op, *arrays, **options):
    kernels.update(tw.plan(op, *arrays, **options).kernels)
    for _ in range(2):  # the second is a repeat call, which C looks up
        result = op(*arrays, **options).numpy()
    digests.append(hashlib.sha256(result.tobytes()).hexdigest())
    return result


weight = whole(72, 128)
for tokens in (33, 40):  # C binds the first one's plan to the second
    x = whole(tokens, 128)
    exact = x.numpy().astype("f4") @ weight.numpy().astype("f4").T
    assert (run(tw.linear, x, weight, out_dtype="float32") == exact).all()
run(tw.rms_norm, x, whole(128))
run(tw.add, x, x)
run(tw.attention, whole(2, 40, 64), whole(1, 40, 64), whole(1, 40, 64), causal=True)
ids = whole(40, 2, dtype="int32", low=0)
run(tw.moe, x, whole(3, 128, 128), whole(3, 128, 64), ids, whole(40, 2, dtype="float32"))
x.__dlpack__()
print(json.dumps({"machine": platform.machine(), "kernels": sorted(kernels), "digests": digests}))
