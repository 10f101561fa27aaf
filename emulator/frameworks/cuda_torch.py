"""Runs a CUDA build of PyTorch on the emulator. Call `install()` before anything imports torch.

Its tensors, allocator, streams, graphs and autograd are torch's own, on the runtime in cudart.c. Triton's
kernels, and so Inductor's, are emulated as ours are. Only the kernels inside torch are replaced.
"""

import ctypes
import os
import sys

from emulator.api import LIBRARY
from emulator.environments import CUDA_TORCH


def install():
    assert "torch" not in sys.modules, "torch has already loaded NVIDIA's runtime"
    # The loader reuses a library that it already has under the name that torch asks for.
    for library in (LIBRARY, CUDA_TORCH / "libcudart.so.13"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = str(LIBRARY.parent)
    # Or Inductor would leave a router's topk to a kernel of torch's, which cannot be captured.
    os.environ["TORCHINDUCTOR_DECOMPOSE_SORT_OPS"] = "1"

    from emulator.frameworks import torch_kernels

    torch_kernels.replace()
