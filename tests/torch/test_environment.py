"""Runs this folder in the environment that has torch."""

from tests.runtime.support import run_with_frameworks


def test_with_real_torch():
    run_with_frameworks("tests/torch")
