"""What a step works with: the GPU, the folder of results, and commands run against the clock."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import tilewright
from generator import BUILD, ROOT
from tilewright.runtime.cuda.device import Device


class Finished(NamedTuple):
    status: int | None  # None if it ran out of time
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:300]


class Machine:
    def __init__(self, device: Device, results: Path, scratch: Path = BUILD / "scratch") -> None:
        self.device, self.log, self.scratch = device, results / "log.txt", scratch
        scratch.mkdir(parents=True, exist_ok=True)
        self.is_rehearsal = "(emulated)" in device.name
        # The emulator's times are not a GPU's, so they go with the unpacked bundle when it is removed.
        self.timings = scratch if self.is_rehearsal else results
        self.deadline = time.monotonic()  # of the present step

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def python(self, module: str, *arguments: object, prints_times: bool = False) -> Finished:
        return self.run(sys.executable, "-m", module, *arguments, prints_times=prints_times)

    def run(self, *command: object, prints_times: bool = False) -> Finished:
        """Its output goes straight to the log, which so holds it even if this process is killed."""
        words = [str(word) for word in command]
        log = self.timings / self.log.name if prints_times else self.log
        with log.open("a+", encoding="utf-8", errors="replace") as file:
            print(f"\n$ {' '.join(words)}", file=file, flush=True)
            start = file.tell()
            child = subprocess.Popen(
                words,
                cwd=ROOT,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = child.wait(self.seconds_left)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                # Its workers too: one that is left in a hung kernel would hold the GPU.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            file.seek(start)
            return Finished(status, file.read())


def _environment() -> dict[str, str]:
    path = [
        str(Path(tilewright.__file__).parents[1]),
        str(ROOT),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
        "TRITON_CACHE_DIR": str(BUILD / "triton-cache"),
        # JAX would take three quarters of the memory as it starts.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
