"""make does not pass over a choice in silence."""

import pytest

from tests.support.make import run_make


@pytest.mark.parametrize(
    ("given", "meant"),
    [("ARCH", "ARCHS"), ("ACRHS", "ARCHS"), ("workload", "WORKLOAD"), ("GPU", "GPUS"), ("TEST", "TESTS")],
)
def test_a_misspelt_variable_stops_make(given, meant):
    done = run_make("-n", "clean", f"{given}=x")
    assert done.returncode != 0 and f"there is no {given}=; the nearest is {meant}=" in done.stderr


def test_the_variables_of_other_software_pass():
    others = ("CXX=g++", "CUDA_HOME=/x", "CUDA_VISIBLE_DEVICES=1", "EMULATOR_GPUS=h100", "PYTHONPATH=.")
    done = run_make("-n", "clean", "ARCHS=sm_80", *others)
    assert (done.returncode, done.stderr) == (0, "")


def test_architectures_in_the_environment_get_a_warning():
    assert "ARCHS in the environment is ignored" in run_make("-n", "clean", ARCHS="sm_90a").stderr
    assert run_make("-n", "clean", "ARCHS=sm_80", ARCHS="sm_90a").stderr == ""
    assert run_make("-n", "clean", ARCHS="x86_64").stderr == ""
