"""What a step works with: the GPU, the folder of results, and commands run against the clock."""

from __future__ import annotations

import contextlib
import copy
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tilewright
from generator import BUILD, ROOT
from tilewright.measure.timing import is_emulated
from tilewright.runtime.cuda.device import Device

# It also holds the packages that the bundle carried.
SITE = Path(tilewright.__file__).parents[1]
# Of one command's output, which keeps the log small enough to bring back.
MOST_LOGGED = 400_000


class Finished(NamedTuple):
    status: int | None  # None if it ran out of time
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:400]


class Machine:
    def __init__(
        self,
        device: Device,
        results: Path,
        scratch: Path = BUILD / "scratch",
        variants: Sequence[str] = (),
        rows: Sequence[str] = (),
    ) -> None:
        self.device, self.results, self.log, self.scratch = device, results, results / "log.txt", scratch
        self.variants = variants  # parts of the names of those to check; by default all
        self.rows = rows  # what to time, as arguments of `python -m tilewright bench`
        scratch.mkdir(parents=True, exist_ok=True)
        self.is_rehearsal = is_emulated(device.gpu)
        self._root, self._site = ROOT, SITE
        self.deadline = time.monotonic()  # of the present step

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def using(self, root: Path, site: Path) -> Machine:
        """For the present step, with other source: the package in `site`, and the rest in `root`."""
        other = copy.copy(self)
        other._root, other._site = root, site
        return other

    def python(self, module: str, *arguments: object) -> Finished:
        return self.run(sys.executable, "-m", module, *arguments)

    def run(self, *command: object) -> Finished:
        """Its output goes straight to the log, which so holds it even if this process is killed."""
        words = [str(word) for word in command]
        with self.log.open("a+", encoding="utf-8", errors="replace") as file:
            print(f"\n$ {' '.join(words)}", file=file, flush=True)
            start = file.tell()
            child = subprocess.Popen(
                words,
                cwd=self._root,
                env=self._environment(),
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
            output = file.read()
            if len(output) > MOST_LOGGED:
                file.truncate(start)
                half = MOST_LOGGED // 2
                print(output[:half], "[the middle is left out]", output[-half:], sep="\n", file=file)
            return Finished(status, output)

    def _environment(self) -> dict[str, str]:
        path = dict.fromkeys([str(self._site), str(self._root), str(SITE), os.environ.get("PYTHONPATH")])
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PYTHONUNBUFFERED": "1",
            "REQUIRE_GPU": str(int(not self.is_rehearsal)),
            "TRITON_CACHE_DIR": str(BUILD / "triton-cache"),
            # JAX would take three quarters of the memory as it starts.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
