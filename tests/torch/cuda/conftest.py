"""Real `cuda` tensors: on a GPU, or on the emulator through tests/support/cuda_torch.py."""

import pytest


@pytest.fixture(autouse=True)
def _needs_cuda():
    import torch  # not above: pytest reads this file before the plugin has installed the runtime

    if not torch.cuda.is_available():
        pytest.skip("needs CUDA torch, which `make test-all` runs on the emulator")
    torch.manual_seed(0)
