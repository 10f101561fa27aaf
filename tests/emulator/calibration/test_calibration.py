"""Kernels from other compilers, known to work on hardware, give exact results on the emulator."""

import ctypes

import pytest

from emulator.api import SCHEDULES, emulator
from emulator.calibration.cases import CASES
from emulator.calibration.outcomes import outcomes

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
