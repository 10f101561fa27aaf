from tilewright.hardware import tuning_target
from tilewright.ops.matmul.samples import MatmulRow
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
