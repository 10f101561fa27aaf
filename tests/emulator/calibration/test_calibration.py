"""Kernels from other compilers, known to work on hardware, give exact results on the emulator.

The gate is in this file so that one worker runs the peers, once, for both.
"""

import ctypes
import json
import re
import subprocess
import sys

import pytest

from emulator.api import ROOT, SCHEDULES, emulator, environment
from emulator.calibration.cases import CASES
from emulator.calibration.outcomes import calibrated_modes, outcomes

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


def compute_capability(driver):
    digits = {CAPABILITY_MAJOR: ctypes.c_int(), CAPABILITY_MINOR: ctypes.c_int()}
    for attribute, digit in digits.items():
        driver.cuDeviceGetAttribute(ctypes.byref(digit), attribute, 0)
    return [digit.value for digit in digits.values()]


@pytest.fixture(scope="module")
def real_driver():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        pytest.skip("no driver")
    if hasattr(driver, "emulatorTakeLaunches") or driver.cuInit(0) != 0:
        pytest.skip("no GPU")
    return driver


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_exact_on_the_emulator_under_every_schedule(case):
    errors = {schedule: outcomes(case.gpu)[case.name, schedule]["error"] for schedule in SCHEDULES}
    assert errors == dict.fromkeys(SCHEDULES)


@pytest.mark.parametrize("gpu", sorted({case.gpu for case in CASES}))
def test_exact_on_a_real_gpu(real_driver, gpu):
    if compute_capability(real_driver) != compute_capability(emulator(gpu).library):
        pytest.skip("another kind of GPU")
    errors = {name: run["error"] for (name, _), run in outcomes(gpu, emulated=False).items()}
    assert errors == dict.fromkeys(case.name for case in CASES if case.gpu == gpu)


def from_the_specification_only():
    """The exceptions are kept in the docs, where users can see them: in backquotes, in one paragraph."""
    page = (ROOT / "docs/internals/emulator.md").read_text()
    paragraph = page[page.index("From the specification only:") :].split("\n\n")[0]
    return set(re.findall(r"`([^`]+)`", " ".join(paragraph.split())))


def modes_by_shipped_variant(scope):
    settings = environment(gpus="a100:2,l40s:2,h100:2,b200:2,thor:2,rtx5090:2", checks="off")
    child = subprocess.run(
        [sys.executable, "-m", "tests.emulator.calibration.shipped_modes", scope],
        cwd=ROOT,
        env=settings,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize("scope", ["--kinds", pytest.param("--all", marks=pytest.mark.exhaustive)])
def test_every_shipped_mode_is_calibrated(scope):
    """A layout that no peer has exercised could be misread alike by a kernel of ours and by the emulator."""
    shipped_modes = modes_by_shipped_variant(scope)
    assert [name for name, modes in shipped_modes.items() if modes is None] == [], (
        "no emulated GPU runs these"
    )
    assert any(shipped_modes.values())

    allowed = calibrated_modes() | from_the_specification_only()
    users = {mode: name for name, modes in shipped_modes.items() for mode in modes}
    uncalibrated = {mode: name for mode, name in users.items() if mode not in allowed}
    assert uncalibrated == {}, "add a peer's kernel that uses each of these to emulator/calibration/cases.py"
    assert from_the_specification_only() <= users.keys() - calibrated_modes(), "the docs list is out of date"
