"""Runs this folder in the environments that have torch."""

import shlex
import subprocess

import pytest

from emulator.environments import CUDA_TORCH_PYTHON
from tests.runtime.support import run_with_frameworks
from tests.support.paths import ROOT

ON_CUDA = (
    "tests/torch/cuda",
    "tests/torch/test_on_gpu.py",
    "tests/runtime/frameworks/test_torch_device.py",
    "tests/runtime/frameworks/test_torch_unseen.py",
)


def test_with_real_torch(request, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", shlex.join(["-m", request.config.option.markexpr]))
    run_with_frameworks("tests/torch")


@pytest.mark.exhaustive
def test_with_cuda_torch():
    options = ("-p", "tests.support.cuda_torch", "-q", "-rs", "--tb=short")
    subprocess.run([CUDA_TORCH_PYTHON, "-m", "pytest", *options, *ON_CUDA], cwd=ROOT, check=True)
