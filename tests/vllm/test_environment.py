"""Runs this folder in the environment that has vLLM."""

import subprocess
import sys

import pytest

from emulator.environments import VLLM_PYTHON
from tests.support.paths import ROOT

pytestmark = pytest.mark.exhaustive


def test_with_real_vllm(emulator):
    """Only the emulator takes the CPU tensors on which the engine runs there."""
    if sys.version_info < (3, 11):
        pytest.skip("vLLM needs Python 3.11")
    subprocess.run(
        [VLLM_PYTHON, "-m", "pytest", "-q", "-rs", "--tb=short", "tests/vllm"], cwd=ROOT, check=True
    )
