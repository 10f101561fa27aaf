import math
from dataclasses import dataclass

import pytest

from generator.select import shipping, tuner
from tilewright import registry
from tilewright.core.kernel import Cost
from tilewright.hardware import ARCHS, GPUS
from tilewright.measure import workload

H100, SM90 = GPUS["h100"], ARCHS["sm_90a"]


@dataclass(frozen=True)
class Priced:
    """A kernel whose time for problem i is times[i]."""

    name: str
    times: tuple

    def refusal(self, problem, gpu):
        return None if self.times[problem] < math.inf else "no"

    def cost(self, problem, gpu):
        return Cost(self.times[problem], 1, "")


def kept(table, problems=None, required=()):
    groups = {name: (Priced(name, times),) for name, times in table.items()}
    problems = range(len(next(iter(table.values())))) if problems is None else problems
    baseline = {groups[name]: "baseline" for name in required}
    return [
        kernel.name
        for kernel in tuner.select(list(problems), list(groups.values()), baseline, H100, {}).kernels
    ]


def test_one_variant_that_is_nearly_best_everywhere_is_enough():
    assert kept({"left": (1, 9), "right": (9, 1), "both": (1.001, 1.001)}) == ["both"]


def test_a_compromise_goes_once_specialists_have_joined():
    assert sorted(kept({"left": (1, 9), "right": (9, 1), "both": (1.5, 1.5)})) == ["left", "right"]


def test_a_rare_problem_is_not_left_slow_or_uncovered():
    table = {"common": (1, 1.3, math.inf), "rare": (2, 1, math.inf), "only": (5, 5, 5)}
    assert sorted(kept(table, [0] * 500 + [1, 2])) == ["common", "only", "rare"]


def test_the_baseline_ships_though_nothing_needs_it():
    assert kept({"baseline": (9,), "best": (1,)}, required=["baseline"]) == ["baseline", "best"]
    assert kept({"baseline": (9,), "best": (1,)}, problems=[], required=["baseline"]) == ["baseline"]


@pytest.mark.parametrize("arch", ARCHS.values(), ids=str)
def test_a_space_has_distinct_names_and_a_baseline_that_can_be_built(arch):
    for space in registry.spaces().values():
        kernels = {kernel for group in space.valid_groups(arch) for kernel in group}
        assert len({kernel.name for kernel in kernels}) == len(kernels)
        assert {kernel for group in space.baseline(arch) for kernel in group} <= kernels


def test_a_step_gives_no_distance_while_a_problem_is_uncovered():
    table = {"first": (2, math.inf), "second": (math.inf, 3000), "best": (1, 1)}
    groups = [(Priced(name, times),) for name, times in table.items()]
    steps = tuner.select([0, 1], groups, dict.fromkeys(groups[:2], "baseline"), H100, {}).steps
    assert [step.uncovered for step in steps] == [1, 0, 0]
    assert [step.distance for step in steps] == [None, pytest.approx((6000**0.5, 3000)), (1, 1)]
    assert steps[2].reason == "saves 98.7%"


def test_the_workload_decides_what_ships(tmp_path):
    (tmp_path / "mine.csv").write_text("name,op,m,n,k\nwave,matmul,256,7168,4096\n")
    shipment = shipping.decide(SM90, workload.read([tmp_path / "mine.csv"]))
    (pick,) = shipment.picks
    assert shipment.selections["matmul"].candidates > 300
    assert pick.kernel not in shipping.decide(SM90, []).kernels
    (step,) = (step for step in shipment.selections["matmul"].steps if pick.kernel in step.group)
    assert step.reason.startswith("saves")
