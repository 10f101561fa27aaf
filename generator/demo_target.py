"""make demo: prints, as variables for make, the architectures to build and the GPU to emulate, if any."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from generator import commandline
from tilewright.errors import Error
from tilewright.hardware import GPUS, Arch, best_arch
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import get_device

# The emulator's devices that we have a description of, the one that the demo prefers first.
EMULATED_GPUS = ("h100", "b200", "thor", "rtx5090", "l40s", "a100")


class Target(NamedTuple):
    archs: Sequence[Arch]
    emulated: str = ""  # as EMULATOR_GPUS takes it


def choose(archs: Sequence[Arch], cuda_major: int) -> Target:
    """The one of these that this machine's GPU runs, or else the one that an emulated GPU does."""
    with contextlib.suppress(Error):
        native = best_arch(archs, get_device(0).gpu.capability)
        if native and driver.version() >= 1000 * cuda_major:
            return Target([native])
    wanted = os.environ.get("EMULATOR_GPUS", "").partition(",")[0].strip()
    for emulated in [wanted] if wanted else EMULATED_GPUS:
        gpu = GPUS.get(emulated.partition(":")[0])
        if gpu and (arch := best_arch(archs, gpu.capability)):
            return Target([arch], emulated)
    # A GPU that only the emulator knows may run any of them. If it runs none, the wheel says so.
    return Target(archs, wanted or EMULATED_GPUS[0])


def main() -> None:
    options = commandline.parser_for(__doc__).parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        tools, archs, _ = commandline.choices_of(options)
        target = choose(archs, tools.cuda_major)
        if target.emulated:
            print(
                f"No GPU here runs these kernels, so the demo builds the emulator and its {target.emulated}."
            )
    built = archs if options.archs else target.archs
    print(f"ARCHS={','.join(arch.name for arch in built)} EMULATED={target.emulated}")


if __name__ == "__main__":
    commandline.run(main)
