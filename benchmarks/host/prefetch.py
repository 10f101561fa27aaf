"""What a decode product asks of DRAM before it waits for the previous kernel."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator

import tilewright as tw
from benchmarks.host.figure import Figure
from emulator import api
from generator import ROOT
from tilewright.gemm.kernel import Gemm
from tilewright.hardware import KIB
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device

GPUS = ("h100", "b200", "rtx5090")
DTYPES = ("bfloat16", "float8_e4m3fn", "float32")
M, N, K = 1, 4096, 4096
LEAST_KIB = 64


def kib_for_each_sm(dtype: str, ordinal: int) -> float:
    """Over the blocks that start at once, and the SMs that have one."""
    x, weight, scale = (
        tw.zeros(shape, kind, ordinal)
        for shape, kind in (((M, K), dtype), ((N, K), dtype), ((1,), "float32"))
    )
    hooks, device = api.hooks(), get_device(ordinal)
    assert hooks
    if dtype == "float8_e4m3fn":
        tw.scaled_matmul(x, weight.T, scale, scale)
    else:
        tw.linear(x, weight)
    launch = hooks.take_launches()[0]
    kernel = library.shipped().variants_on(device)[launch.kernel].kernel
    assert isinstance(kernel, Gemm)
    first = launch.bytes_prefetched_before_wait_by_block[: device.gpu.sms * kernel.blocks_per_sm]
    return float(sum(first)) / min(len(first), device.gpu.sms) / KIB


def figures() -> Iterator[Figure]:
    """Weights that an SM requests before griddepcontrol.wait, at 1x4096x4096 (counted by the emulator)"""
    environment = api.environment(gpus=",".join(GPUS), checks="off")
    counted = subprocess.check_output([sys.executable, "-m", __name__], env=environment, cwd=ROOT)
    for subject, kib in json.loads(counted).items():
        yield Figure(subject, f"{kib:.0f} KiB", f"at least {LEAST_KIB}", kib >= LEAST_KIB)


if __name__ == "__main__":
    print(
        json.dumps(
            {
                f"{gpu}, {dtype}": kib_for_each_sm(dtype, ordinal)
                for ordinal, gpu in enumerate(GPUS)
                for dtype in DTYPES
            }
        )
    )
