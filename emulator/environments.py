"""The Python environments that hold Triton and PyTorch, apart from the project's own."""

from __future__ import annotations

import os

from emulator.api import LIBRARY, ROOT, environment

TRITON_PYTHON = ROOT / "build/peers/triton/bin/python"
TORCH_PYTHON = ROOT / "build/peers/torch/bin/python"
CUDA_TORCH = ROOT / "build/cuda-torch"
CUDA_TORCH_PYTHON = CUDA_TORCH / "env/bin/python"
GPTQMODEL_PYTHON = ROOT / "build/gptqmodel/env/bin/python"
VLLM = ROOT / "build/vllm"
VLLM_PYTHON = VLLM / "env/bin/python"


def triton_environment(*, emulated=True, **variables):
    """For a child process that imports Triton, on the emulator as `api.environment` sets it up."""
    settings = {"TRITON_CACHE_DIR": str(ROOT / "build/peers/triton-cache"), "TRITON_DEFAULT_FP_FUSION": "1"}
    if not emulated:
        return {**os.environ, **settings}
    return {**environment(**variables), **settings, "TRITON_LIBCUDA_PATH": str(LIBRARY.parent)}
