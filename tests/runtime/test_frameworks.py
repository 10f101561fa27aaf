"""Runs frameworks/ in the environment that has torch and JAX."""

import shlex

from tests.runtime.support import run_with_frameworks


def test_with_real_torch_and_jax(request, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", shlex.join(["-m", request.config.option.markexpr]))
    run_with_frameworks("tests/runtime/frameworks")
