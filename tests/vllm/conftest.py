import os
import sys
from pathlib import Path

from emulator.environments import VLLM

HAS_VLLM = Path(sys.prefix).resolve() == (VLLM / "env").resolve()

if HAS_VLLM:
    # By default vLLM reports its usage, and finds its own address by way of an outside one.
    os.environ.update(
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
    )
    # The engine runs in this process on CPU tensors, with its own Triton kernels interpreted.
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CACHE_ROOT=str(VLLM / "cache"),
        VLLM_CONFIG_ROOT=str(VLLM / "cache"),
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",  # or vLLM turns Triton off for want of a GPU
        TORCHDYNAMO_DISABLE="1",
        OMP_NUM_THREADS="1",
    )
    sys.path.append(str(VLLM / "metadata"))


def pytest_ignore_collect(collection_path):
    """test_environment.py runs the others in the environment that has vLLM."""
    return (collection_path.name == "test_environment.py") == HAS_VLLM or None
