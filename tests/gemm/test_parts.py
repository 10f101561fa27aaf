"""A GEMM kernel is composed of parts, and each part has its own struct of arguments."""

import pytest

from tilewright import registry
from tilewright.core.cost import CONSTANTS
from tilewright.gemm.kernel import Gemm
from tilewright.hardware import ARCHS, GPUS
from tilewright.ops.matmul.samples import MatmulRow


def gemms(arch):
    groups = (group for space in registry.spaces().values() for group in space.baseline(arch))
    return [kernel for group in groups for kernel in group if isinstance(kernel, Gemm)]


def test_no_kernel_or_part_has_two_bases():
    classes = {type(one) for arch in ARCHS.values() for gemm in gemms(arch) for one in (gemm, *gemm.parts)}
    assert len(classes) > 20
    assert [kind for kind in classes if len(kind.__bases__) > 1] == []


@pytest.mark.parametrize("arch", ARCHS.values(), ids=str)
def test_no_two_structs_of_a_kernel_share_a_name(arch):
    """C++ knows each by its name alone."""
    for gemm in gemms(arch):
        names = [used.__name__ for used in gemm.arguments.uses()]
        assert len(set(names)) == len(names), gemm.name


def test_a_gpu_has_one_launch_time_for_every_main_loop(monkeypatch):
    gpu, (problem,) = GPUS["h100"], MatmulRow(m=256, n=256, k=256).call().lower().problems
    able = [gemm for gemm in gemms(ARCHS["sm_90a"]) if gemm.refusal(problem, gpu) is None]
    assert len({gemm.mainloop.family for gemm in able}) == 2

    before = [gemm.cost(problem, gpu).seconds for gemm in able]
    slower = CONSTANTS["wgmma"]._replace(launch_seconds=CONSTANTS["wgmma"].launch_seconds + 1e-6)
    monkeypatch.setitem(CONSTANTS, "wgmma", slower)
    assert [gemm.cost(problem, gpu).seconds - 1e-6 for gemm in able] == pytest.approx(before)
