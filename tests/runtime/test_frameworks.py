"""Runs frameworks/ in the environment that has torch and JAX."""

from tests.runtime.support import run_with_frameworks


def test_with_real_torch_and_jax():
    run_with_frameworks("tests/runtime/frameworks")
