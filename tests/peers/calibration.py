"""Runs the peers in their own environment, once a process, and says what came of it."""

import functools
import json
import os
import subprocess

from tests.emulator.support import LIBRARY, ROOT, SCHEDULES, environment
from tests.peers.cases import CASES

TRITON_PYTHON = ROOT / "build/peers/triton/bin/python"


def triton_environment(*, emulated=True, **variables):
    """For a child process that imports Triton, on the emulator as `support.environment` sets it up."""
    settings = {"TRITON_CACHE_DIR": str(ROOT / "build/peers/triton-cache"), "TRITON_DEFAULT_FP_FUSION": "1"}
    if not emulated:
        return {**os.environ, **settings}
    return {**environment(**variables), **settings, "TRITON_LIBCUDA_PATH": str(LIBRARY.parent)}


@functools.cache
def outcomes(gpu, emulated=True):
    """What run.py printed for the cases of `gpu`, by case name and schedule."""
    child = subprocess.run(
        [TRITON_PYTHON, "-m", "tests.peers.run", gpu],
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
