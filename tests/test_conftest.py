"""Where the tests run, and what they pass on to their children."""

import os
import subprocess
import sys

import pytest

from emulator import api
from tests.support.paths import ROOT


def test_the_callers_python_path_is_kept():
    """`run_pytest` runs this again with a path of its own."""
    assert os.environ.get("CALLERS_PATH", str(ROOT)) in os.environ["PYTHONPATH"].split(os.pathsep)


def run_pytest(gpus, **variables):
    test = f"{__file__}::{test_the_callers_python_path_is_kept.__name__}"
    environment = api.environment(gpus=gpus) | variables
    command = [sys.executable, "-m", "pytest", test]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_run_says_where_its_kernels_run(tmp_path):
    done = run_pytest("h100:4", REQUIRE_GPU="", PYTHONPATH=str(tmp_path), CALLERS_PATH=str(tmp_path))
    assert done.returncode == 0 and "kernels run on the emulator" in done.stdout


@pytest.mark.parametrize(("gpus", "cause"), [("", "found no GPU"), ("h100:4", "is the emulator")])
def test_tests_that_were_asked_for_a_gpu_fail_without_one(gpus, cause):
    done = run_pytest(gpus, REQUIRE_GPU="1")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and cause in done.stderr
