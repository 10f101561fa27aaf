"""Plans a benchmark: what each row will launch, and all else that its time depends on. Nothing runs here."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

import tilewright
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.measure import peers
from tilewright.measure.bench.results import OURS, Comparison, roofline_microseconds
from tilewright.measure.bench.worker import Match
from tilewright.measure.timing import Effort
from tilewright.measure.workload import Entry
from tilewright.runtime import binder, library, measurements
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.launch_plan import make_plan
from tilewright.runtime.library import Variant

DRIVER_RELEASE = Path("/sys/module/nvidia/version")


def _versions(*distributions: str) -> dict[str, str]:
    found = {}
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def describe_wheel() -> dict[str, str]:
    """What a report should say, though it changes a time only through the row's own launches."""
    shipped = library.shipped()
    wheel = {"tilewright": tilewright.__version__} | _versions("tilewright")
    tuned = {library.MEASUREMENTS_VARIABLE: shipped.measurements.name} if shipped.measurements else {}
    return wheel | {"compiled by": shipped.toolchain, "Python": platform.python_version()} | tuned


def describe_conditions(effort: Effort) -> dict[str, str]:
    """Results are taken again once any of this changes, as when a peer has been installed."""
    release = DRIVER_RELEASE.read_text().strip() + ", " if DRIVER_RELEASE.exists() else ""
    return {
        "driver": f"{release}CUDA {driver.version_text(driver.version())}",
        **_versions(*peers.DISTRIBUTIONS),
        "PDL": "on" if binder.pdl_is_on() else "off",
        "rounds": str(effort.rounds),
        "calls in a graph": f"at most {effort.most_calls}",
    }


def plan(
    entries: Sequence[Entry], names: Sequence[str], device: Device, conditions: Mapping[str, str]
) -> list[Match]:
    """One for each distinct row; or, if variants are named, for each of them on each row that it takes."""
    variants = library.shipped().variants_on(device)
    distinct: dict[object, Entry] = {}
    for entry in (entry for entry in entries if entry.problems):
        distinct.setdefault(entry.problems, entry)
    if not distinct:
        raise UnsupportedError("no row of this workload is of an op that has kernels")
    if not names:
        return [_trial(entry, None, device, conditions) for entry in distinct.values()]

    matches = []
    for name in dict.fromkeys(names):
        if name not in variants:
            nearest = "".join(
                f"the nearest is {one}; " for one in difflib.get_close_matches(name, variants, 1)
            )
            raise ShapeError(f"{device.name} has no variant {name!r}: {nearest}`info --variants` lists them")
        variant = variants[name]
        of_its_op = (entry for entry in distinct.values() if entry.problems[0].op == variant.kernel.op)
        tried = [_trial(entry, variant, device, conditions) for entry in of_its_op]
        if not (taken := [match for match in tried if match.planned.kernels]):
            why = tried[0].planned.declined[OURS] if tried else f"there is no {variant.kernel.op} in it"
            raise UnsupportedError(f"{name} takes no row of this workload: {why}")
        matches += taken
    return matches


def _trial(entry: Entry, variant: Variant | None, device: Device, conditions: Mapping[str, str]) -> Match:
    call, gpu = entry.row.call()._replace(config=variant), device.gpu
    row = Comparison(
        entry.name, entry.op, str(entry.row), gpu.identity, variant.kernel.name if variant else ""
    )
    try:
        planned = make_plan(call, gpu)
    except UnsupportedError as error:
        return Match(entry, dataclasses.replace(row, declined={OURS: str(error)}))
    variants = library.shipped().variants_on(device)
    # Each launch's name, grid, PDL flag and arguments.
    launches = (f"{variants[one.cubin].build.machine_code} {one[:7]}" for one in planned.launches)
    row = dataclasses.replace(
        row,
        kernels=list(planned.kernels),
        code=measurements.code_of([*launches, str(conditions)]),
        flops=sum(problem.flops for problem in entry.problems),
        nbytes=sum(problem.nbytes for problem in entry.problems),
        roofline_us=roofline_microseconds(call, gpu),
    )
    return Match(entry, row)
