"""A plugin that gives a CUDA build of torch the emulator, unless there is a GPU. `make cuda-torch` first:

build/cuda-torch/env/bin/python -m pytest -p tests.support.cuda_torch tests/torch/cuda
"""

import os
import warnings

import pytest

from emulator import api
from emulator.environments import CUDA_TORCH
from emulator.frameworks import cuda_torch


@pytest.hookimpl(trylast=True)  # after tests/conftest.py has chosen the driver
def pytest_configure():
    os.environ.update(
        TORCHINDUCTOR_CACHE_DIR=str(CUDA_TORCH / "cache"),
        # A cached graph would outlive a change to our ops.
        TORCHINDUCTOR_FX_GRAPH_CACHE="0",
        TORCHINDUCTOR_AUTOGRAD_CACHE="0",
        TORCHINDUCTOR_COMPILE_THREADS="1",
    )
    if api.hooks():
        cuda_torch.install()

    import torch

    # Otherwise every test would be skipped, and the run would pass.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that torch has no kernels for some of the emulated GPUs
        torch.cuda.init()
