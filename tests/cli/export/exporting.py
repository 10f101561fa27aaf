"""Exports a workload, and compiles it as the manual says."""

import ctypes
import subprocess
import sysconfig
from pathlib import Path

from tests.support.paths import ROOT
from tilewright.__main__ import main

EXAMPLES = ROOT / "examples/export"
CC = ["cc", "-std=c11", "-Wall", "-Wextra", "-Werror"]
CUDA_INCLUDE = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")


def export(workload, folder, *options):
    """Gives the exit status. A workload that is text is saved as my.csv."""
    if isinstance(workload, str):
        (folder / "my.csv").write_text(workload)
        workload = folder / "my.csv"
    return main(["export", str(workload), "-o", str(folder), *options])


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Exported:
    """The functions of a workload for a device, in this process. A call gives the status and the message."""

    def __init__(self, workload, folder, device):
        assert export(workload, folder, "--gpu", device.gpu.name, "--sms", str(device.gpu.sms)) == 0
        run(*CC, "-pedantic", "-shared", "-fPIC", "tw_my.c", "-o", "my.so", cwd=folder)
        self.library, self.device = ctypes.CDLL(str(folder / "my.so")), device
        self.library.tw_my_message.restype = ctypes.c_char_p

    def call(self, name, *words):
        status = getattr(self.library, f"tw_my_{name}")(*(ctypes.c_int64(word) for word in words))
        return status, self.library.tw_my_message().decode() if status else ""

    def __call__(self, name, *words):
        with self.device.current():
            return self.call(name, *words)

    def workspace(self, name, tokens):
        nbytes = ctypes.c_size_t()
        assert self.call(f"{name}_workspace", tokens, ctypes.addressof(nbytes)) == (0, "")
        return nbytes.value
