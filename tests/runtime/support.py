"""Operands whose products are exact, other people's arrays, and tests in a process of their own."""

import functools
import importlib.util
import inspect
import subprocess
import sys

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from emulator.api import environment
from emulator.environments import TORCH_PYTHON
from tests.support.paths import ROOT
from tilewright.dtypes import FLOAT16
from tilewright.hardware import GPUS
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library
from tilewright.runtime.launch_plan import make_plan

M, N, K = 24, 40, 64


def integers(shape, dtype="float16", seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def linear_case(m=M, n=N, k=K, dtype="float16", seed=0):
    """x, weight and x @ weight.T, on the host. Even bfloat16 holds every sum."""
    x, weight = integers((m, k), dtype, seed), integers((n, k), dtype, seed + 1)
    return x, weight, (x.astype(np.float32) @ weight.astype(np.float32).T).astype(dtype)


def device_case(device=0, **sizes):
    x, weight, expected = linear_case(**sizes)
    return tw.asarray(x, device=device), tw.asarray(weight, device=device), expected


def full(shape, value, device=0):
    return tw.asarray(np.full(shape, value, np.float16), device=device)


def address(tensor):
    """Unlike the public protocols, this orders no stream."""
    return tensor._address


def assert_equal(result, expected):
    result = result.numpy() if isinstance(result, tw.Tensor) else result
    np.testing.assert_array_equal(result, expected, strict=True)


class InterfaceArray:
    """Has __cuda_array_interface__ and nothing else."""

    def __init__(self, values, device=0, read_only=False, **entries):
        self.address = cuda.upload(values, device)
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self.address, read_only),
            "typestr": values.dtype.str,
            "shape": values.shape,
            **entries,
        }


class DLPackArray:
    """Has DLPack and nothing else. It notes the stream of each consumer."""

    def __init__(self, tensor):
        self.tensor, self.consumers = tensor, []

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.consumers.append(stream)
        return self.tensor.__dlpack__(stream=stream, max_version=max_version)


def hopper_matmul_kernels(layout="nn"):
    """The few that an H100 runs for one small float16 product, for the tests that need cubins on disk."""
    gpu, row = GPUS["h100"], MatmulRow(dtype=FLOAT16, layout=layout, m=64, n=64, k=64)
    variants = library.shipped().variants(library.shipped().arch_for(gpu))
    return [variants[name].kernel for name in make_plan(row.call(), gpu).kernels]


def run_python(*arguments, env=None, check=True):
    child = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=600)
    assert not check or child.returncode == 0, child.stdout + child.stderr
    return child


def run_with_frameworks(folder):
    if importlib.util.find_spec("torch"):
        pytest.skip("they run in this process")
    command = [TORCH_PYTHON, "-m", "pytest", "-q", "-rs", "--tb=short", folder]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(child.stdout, child.stderr)
    assert child.returncode == 0


def isolated(**variables):
    """Runs a test in a new process on an emulator with these settings. Its parameters must be literals."""

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            call = f"{test.__name__}.__wrapped__(**{parameters!r})"
            module = inspect.getmodule(test).__name__
            run_python("-c", f"from {module} import {test.__name__}; {call}", env=environment(**variables))

        return run

    return decorate
