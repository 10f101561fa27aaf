"""Verifies every shipped kernel on this GPU, and prints a report fit for a bug report."""

from __future__ import annotations

import argparse
import time

from tilewright.cli import info
from tilewright.errors import DriverError
from tilewright.runtime import library
from tilewright.runtime.device import Device, get_device
from tilewright.runtime.library import Variant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--only", default="", metavar="TEXT", help="only kernels with this in their name")


def run(options: argparse.Namespace) -> int:
    from tilewright.samples._trial import WrongResult

    print(*info.describe(), sep="\n", flush=True)
    device = get_device(options.device)
    variants = [
        variant
        for name, variant in library.shipped().variants_on(device).items()
        if options.only in name and variant.kernel.shared_bytes <= device.gpu.shared_bytes
    ]
    started, passed, failed = time.monotonic(), 0, 0
    for variant in variants:
        # The name goes out first, so that a hang shows which kernel it was.
        print(f"{variant.kernel.name:<56}", end=" ", flush=True)
        try:
            print(f"ok, {check_variant(variant, device)} calls")
            passed += 1
        except (WrongResult, DriverError) as error:
            print(f"FAILED: {error}")
            failed += 1
            if not _is_alive(device):
                print("a fault ends the process's use of the GPU: check the other kernels with --only")
                break
    seconds = time.monotonic() - started
    print(f"{passed} of {len(variants)} kernels passed and {failed} failed, in {seconds:.0f} s")
    return 0 if variants and passed == len(variants) else 1


def check_variant(variant: Variant, device: Device) -> int:
    """Exactly on small integers, then once on random normals. Gives the number of calls."""
    from tilewright.samples._trial import Trial, WrongResult, trials_of

    calls = trials_of(variant, device)
    if not calls:
        raise WrongResult("it takes none of its op's trials")
    for call, values in [*((call, "integers") for call in calls), (calls[-1], "normal")]:
        try:
            Trial(call, device, values).attempt(variant)  # type: ignore[arg-type]
        except WrongResult as error:
            operands = "; ".join(str(layout) for layout in call.operands if layout)
            raise WrongResult(f"{error} ({operands})") from None
    return len(calls) + 1


def _is_alive(device: Device) -> bool:
    from tilewright.runtime import streams

    try:
        streams.synchronize(device)
    except DriverError:
        return False
    return True
