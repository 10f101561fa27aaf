"""Shows what is installed, and whether it can run here."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Iterator
from pathlib import Path

import tilewright
from tilewright.errors import Error
from tilewright.runtime import binder, library
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import device_count, get_device

# Written into the wheel when it is packed.
BUILD_RECORD = Path(__file__).parent.parent / "toolchain.txt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--variants", action="store_true", help="also name every kernel")


def run(options: argparse.Namespace) -> int:
    print(*describe(options.variants), sep="\n")
    return 0


def describe(name_variants: bool = False) -> Iterator[str]:
    shipped = library.shipped()
    yield f"tilewright {tilewright.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield f"compiled by {shipped.toolchain}"
    if BUILD_RECORD.exists():
        yield from BUILD_RECORD.read_text(encoding="utf-8").splitlines()
    for arch in shipped.archs:
        yield f"{arch}: {len(shipped.variants(arch))} kernels"
        if name_variants:
            yield from (f"  {name}" for name in shipped.variants(arch))
    try:
        yield f"driver: CUDA {driver.version_text(driver.version())}"
        for ordinal in range(device_count()):
            yield f"device {ordinal}: {_describe_device(ordinal)}"
            if shipped.measurements:
                yield f"  {_describe_tuning(shipped.measurements, ordinal)}"
        if not binder.pdl_is_on():
            yield "launches do not overlap: that needs CUDA 12.3's driver, and TILEWRIGHT_PDL unset or 1"
    except Error as error:
        yield f"cannot run: {error}"


def _describe_tuning(path: Path, ordinal: int) -> str:
    from tilewright.runtime.local_tuning import LocalTuning

    try:
        return str(LocalTuning(path, library.shipped(), get_device(ordinal).gpu))
    except Error as error:
        return f"cannot run: {error}"


def _describe_device(ordinal: int) -> str:
    device = get_device(ordinal)
    major, minor = device.gpu.capability
    try:
        library.shipped().variants_on(device)
        verdict = f"runs the {library.shipped().arch_for(device.gpu)} kernels"
    except Error as error:
        verdict = f"cannot run: {error}"
    return f"{device.gpu.identity}, compute capability {major}.{minor}; {verdict}"
