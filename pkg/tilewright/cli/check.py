"""Verifies every shipped kernel on this GPU, alone and in a chain. Its output is fit for a bug report."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.cli import info
from tilewright.errors import DriverError, ShapeError
from tilewright.runtime import library
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.library import Variant

if TYPE_CHECKING:
    from tilewright.measure.case import Values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="only kernels with one of these in their name, and no chain"
    )


def run(options: argparse.Namespace) -> int:
    print(*info.describe(), sep="\n", flush=True)
    device = get_device(options.device)
    variants = variants_to_check(device, options.only or [""])
    started, passed, failed = time.monotonic(), 0, 0
    width = max(len(variant.kernel.name) for variant in variants)
    for variant in variants:
        # The name goes out first, so that a hang shows which kernel it was.
        print(f"{variant.kernel.name:<{width}}", end=" ", flush=True)
        if failure := check_variant(variant, device):
            print(f"FAILED: {failure}")
            failed += 1
            if not is_alive(device):
                print("a fault ends the process's use of the GPU: check the other kernels with --only")
                break
        else:
            print("ok")
            passed += 1
    seconds = time.monotonic() - started
    print(f"{passed} of {len(variants)} kernels passed and {failed} failed, in {seconds:.0f} s")
    is_chain_wrong = not options.only and is_alive(device) and report_chain(device) is False
    return 0 if passed == len(variants) and not is_chain_wrong else 1


def report_chain(device: Device) -> bool | None:
    """Whether dependent calls are right with no synchronisation between them. None if none could be made."""
    from tilewright.measure.case import WrongResult
    from tilewright.measure.chain import Chain

    print("a chain of dependent calls", end=" ", flush=True)
    try:
        chains = (Chain(device, dtype) for dtype in ("bfloat16", "float16"))
        if (chain := next((one for one in chains if one.links), None)) is None:
            print("was not run: no kernel here takes any of its calls")
            return None
        chain.verify()
    except (WrongResult, DriverError) as error:
        print(f"FAILED: {error}. If TILEWRIGHT_PDL=0 cures it, a kernel's PDL wait is missing or misplaced")
        return False
    kernels = {name for link in chain.links for name in link.plan.kernels}
    print(f"is right: {len(chain.links)} calls on {len(kernels)} kernels, with no synchronisation")
    return True


def variants_to_check(device: Device, only: Sequence[str] = ("",)) -> list[Variant]:
    variants = [
        variant
        for name, variant in library.shipped().variants_on(device).items()
        if any(text in name for text in only) and variant.kernel.shared_bytes <= device.gpu.shared_bytes
    ]
    if not variants:
        raise ShapeError(
            f"no kernel for {device.name} has {' or '.join(map(repr, only))} in its name; "
            "`info --variants` lists them"
        )
    return variants


def check_variant(variant: Variant, device: Device) -> str | None:
    """What is wrong with it, if anything: exactly on small integers, then once on random normals."""
    from tilewright.measure.case import Case, WrongResult, cases_launching

    calls = cases_launching(variant, device)
    if not calls:
        return "none of its op's cases launches it"
    kinds: list[Values] = ["integers"] * len(calls)
    for call, values in zip([*calls, calls[-1]], [*kinds, "normal"], strict=True):
        try:
            Case(call, device, values).attempt(call.config)
        except (WrongResult, DriverError) as error:
            return f"{error} ({'; '.join(str(layout) for layout in call.operands if layout)})"
    return None


def is_alive(device: Device) -> bool:
    try:
        streams.synchronize(device)
    except DriverError:
        return False
    return True
