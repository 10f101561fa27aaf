"""With Config(batch_invariant=True), a token's result has the same bits however many tokens there are."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks.host.experts import launches_of
from tests.ops.grouped_matmul.grouped_support import inexact_layer, matmul_variants
from tests.ops.support import put
from tilewright.hardware import ARCHS, tuning_target
from tilewright.ops.grouped_matmul.samples import GroupedMatmulRow
from tilewright.runtime import library

INVARIANT = tw.Config(batch_invariant=True)
# Few ids and many; a token alone in its tile, and in the last of several.
TOKENS = (1, 9, 40, 300)


def operands_of(device, dtype, inner, k):
    """With so few columns and so long a K that one token gets it split."""
    rng = np.random.default_rng(0)
    x, gate_up, down, shares = inexact_layer(rng, dtype, max(TOKENS), 2, 2, inner, k)
    ids = put(rng.integers(2, size=shares.shape), device, "int32")
    return *(put(one, device, dtype) for one in (x, gate_up, down)), ids, put(shares, device, "float32")


def distinct_bits(results):
    last_rows = [result.numpy()[-1] for result in results]
    assert np.isfinite(last_rows[0].astype(np.float64)).all() and last_rows[0].any()
    return len({row.tobytes() for row in last_rows})


@pytest.mark.every_device
@pytest.mark.parametrize(
    ("dtype", "inner", "k"),
    [
        ("float16", 32, 512),
        pytest.param("float16", 20, 60, marks=pytest.mark.exhaustive),
        pytest.param("bfloat16", 512, 64, marks=pytest.mark.exhaustive),
    ],
    ids=["fast", "general", "long second matmul"],
)
def test_the_last_token_of_batches_of_every_size(device, dtype, inner, k):
    x, gate_up, down, ids, shares = operands_of(device, dtype, inner, k)
    batches, bias = [slice(-tokens, None) for tokens in TOKENS], gate_up[:, :, 0]
    layers = (
        tw.moe(x[at], gate_up, down, ids[at], shares[at], residual=x[at], config=INVARIANT) for at in batches
    )
    assert distinct_bits(layers) == 1
    assert (
        distinct_bits(
            tw.grouped_matmul(x[at], gate_up, ids[at], bias=bias, config=INVARIANT) for at in batches
        )
        == 1
    )


def test_every_kernel_that_a_measurement_could_pick_gives_the_same_bits(device):
    """Their epilogues differ. The batch is too large for any to split K."""
    x, gate_up, down, ids, shares = operands_of(device, "float16", 40, 136)
    x, ids, shares, bias = x[:140], ids[:140], shares[:140], gate_up[:, :, 0]
    kernels = {one: one.kernel for one in matmul_variants(device, "float16")}
    able = [
        one
        for one, kernel in kernels.items()
        if kernel.layout == "nt" and kernel.mainloop.family == kernel.arch.family
    ]
    layers = {tw.moe(x, gate_up, down, ids, shares, config=one).numpy().tobytes() for one in able}
    matmuls = {tw.grouped_matmul(x, gate_up, ids, bias=bias, config=one).numpy().tobytes() for one in able}
    assert len(able) > 2 and len(layers) == len(matmuls) == 1


@pytest.mark.parametrize("arch", ARCHS.values(), ids=str)
@pytest.mark.parametrize("form", ["moe", "ids", "offsets"])
@pytest.mark.parametrize("k", [7168, 7172])
def test_one_family_of_mma_takes_all_batches_and_never_splits_k(arch, form, k):
    """The emulator's families all round alike, and a GPU's may not."""
    gpu, families = tuning_target(arch), set()
    kernels = [one.kernel for one in library.shipped().variants(arch).values()]
    for tokens in (1, 2, 64, 5000):
        call = GroupedMatmulRow(tokens=tokens, top_k=8, experts=256, n=512, k=k, form=form).call()
        call = call._replace(config=INVARIANT)
        for problem in call.lower().problems:
            able = {kernel.mainloop.family for kernel in kernels if kernel.refusal(problem, gpu) is None}
            assert able
            families |= able
        matmuls = [one for one in launches_of(call, gpu) if hasattr(one.arguments, "scheduler")]
        assert {one.arguments.scheduler.splits.value for one in matmuls} == {1}
    assert families == {arch.family if k % 8 == 0 else "sync"}
