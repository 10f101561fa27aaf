"""Runs the peers in their own environment, once a process, and says what came of it."""

import functools
import json
import subprocess

from emulator.api import ROOT, SCHEDULES
from emulator.calibration.cases import CASES
from emulator.environments import TRITON_PYTHON, triton_environment


@functools.cache
def outcomes(gpu, emulated=True):
    """What run.py printed for the cases of `gpu`, by case name and schedule."""
    child = subprocess.run(
        [TRITON_PYTHON, "-m", "emulator.calibration.run", gpu],
        cwd=ROOT,
        env=triton_environment(emulated=emulated, gpus=gpu),
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    lines = map(json.loads, child.stdout.splitlines())
    return {(line["case"], line["schedule"]): line for line in lines}


def calibrated_modes():
    """The modes used by a peer's kernel that gave the right result under every schedule."""
    modes = set()
    for case in CASES:
        runs = [outcomes(case.gpu)[case.name, schedule] for schedule in SCHEDULES]
        if not any(run["error"] for run in runs):
            modes.update(*(run["modes"] for run in runs))
    return modes
