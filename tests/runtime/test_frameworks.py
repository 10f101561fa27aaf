"""Runs frameworks/ in the environment that has torch and JAX."""

import importlib.util
import subprocess

import pytest

from emulator.environments import TORCH_PYTHON
from tests.support.paths import ROOT


@pytest.mark.skipif(importlib.util.find_spec("torch") is not None, reason="they run in this process")
def test_with_real_torch_and_jax():
    command = [TORCH_PYTHON, "-m", "pytest", "-q", "-rs", "--tb=short", "tests/runtime/frameworks"]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(child.stdout, child.stderr)
    assert child.returncode == 0
