import random

import pytest

from tilewright.config import UNCONSTRAINED
from tilewright.core.nominal import nominal
from tilewright.dtypes import BFLOAT16, FLOAT32
from tilewright.hardware import GPUS, tuning_target
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.ops.scaled_matmul.samples import ScaledMatmulRow
from tilewright.runtime import library, selection
from tilewright.runtime.library import Library


def test_a_measurement_overrules_the_model_on_its_own_gpu_only():
    measured = Library(library.shipped().folder)
    arch = measured.archs[0]
    gpu, variants = tuning_target(arch), measured.variants(arch).values()
    (problem,) = MatmulRow(m=512, n=512, k=512).call().lower().problems
    best, *_, worst = (choice.variant for choice in selection.rank(problem, gpu, variants))
    for identity, expected in ((f"{gpu.product}, 1 SMs", best), (gpu.identity, worst)):
        measured._timings = {identity: {problem.key: (worst.kernel.name, 1.0)}}
        assert selection.rank(problem, gpu, variants)[0].variant is expected


@pytest.mark.parametrize("gpu", ["h100", "b200", "thor", "a100", "rtx5090"])
def test_no_floor_is_above_its_cost_so_skipping_variants_changes_no_pick(gpu):
    chance, gpu, shipped = random.Random(0), GPUS[gpu], library.shipped()
    variants = shipped.variants(shipped.arch_for(gpu)).values()
    for _ in range(150):
        sizes = {
            axis: int(2 ** chance.uniform(0, 12)) * (1 if axis == "m" else chance.choice([1, 8, 16]))
            for axis in "mnk"
        }
        dtype, precision = chance.choice([(BFLOAT16, "strict")] * 3 + [(FLOAT32, "tf32")])
        row = MatmulRow(
            **sizes,
            dtype=dtype,
            precision=precision,
            batch=chance.choice([1, 1, 1, 7]),
            layout=chance.choice(["nt", "nt", "nn", "tn"]),
        )
        (problem,) = chance.choice([row] * 4 + [ScaledMatmulRow(**sizes)]).call().lower().problems
        ranked = selection.rank(problem, gpu, variants)
        for variant, price in ranked:
            assert variant.kernel.least_seconds(nominal(problem), gpu) <= price.cost.seconds, (
                variant,
                problem.key,
            )
        assert selection.pick(problem, gpu, variants, UNCONSTRAINED) is ranked[0].variant
