"""What `make demo` builds, and where it runs it. The emulator plays the machine's GPU."""

import os
import subprocess
import sys

import pytest

from emulator.api import environment
from tests.support.make import run_make


def target(*choices, env):
    command = [sys.executable, "-m", "generator.demo_target", *choices]
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize(
    ("choices", "machine", "expected"),
    [
        ((), {"gpus": "l40s,h100"}, "ARCHS=sm_89 EMULATED="),
        ((), {"gpus": ""}, "ARCHS=sm_90a EMULATED=h100"),
        ((), {"driver_version": 12040}, "ARCHS=sm_90a EMULATED=h100"),
        (("--cuda=12",), {"driver_version": 12040}, "ARCHS=sm_90a EMULATED="),
        (("--archs=sm_80 sm_90a",), {}, "ARCHS=sm_80,sm_90a EMULATED="),
        (("--archs=sm_100f",), {}, "ARCHS=sm_100f EMULATED=b200"),
    ],
)
def test_it_builds_for_the_gpu_present_or_else_for_an_emulated_one(choices, machine, expected):
    assert target(*choices, env=environment(**machine)) == expected


def test_without_a_driver_the_emulators_own_variable_chooses(tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "EMULATOR_GPUS": "b200:4"}
    assert target(env=env) == "ARCHS=sm_100f EMULATED=b200:4"


def test_the_demo_takes_the_choices_and_keeps_to_its_own_folder():
    said = run_make("-n", "demo-run", "ARCHS=sm_80", "CUDA=12", "WORKLOAD=my.csv", "CONFIGS=my.toml").stdout
    (generate,) = (line for line in said.splitlines() if "generator.generate" in line)
    assert all(f"'{value}'" in generate for value in ("sm_80", "12", "my.csv", "my.toml"))
    assert "--output build/demo/cubins" in generate and "--dist build/demo/dist" in said
