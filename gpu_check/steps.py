"""The steps of the check, most valuable first. One that cannot run says so, and never passes."""

from __future__ import annotations

import functools
import importlib.util
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from generator import MEASUREMENTS, ROOT
from generator.compile.toolchain import installed_tool
from gpu_check import CHOSEN_ROWS, SKIPPED_STATUS, map_probes
from gpu_check.machine import Finished, Machine
from tilewright.cli.check import variants_to_check
from tilewright.hardware import GPUS
from tilewright.measure.bench.results import FILE_NAME
from tilewright.runtime import measurements

PASSED, FAILED, SKIPPED, TIMED_OUT = "passed", "FAILED", "skipped", "TIMED OUT"
MEASURED, REHEARSED = "measured", "rehearsed"

# The row in hand when a step stops taking new ones has this long to end.
LAST_ROW_SECONDS = 12
# After this long a variant has hung. The emulator takes its time.
VARIANT_PATIENCE_SECONDS, REHEARSAL_PATIENCE_SECONDS = 15, 300


class Outcome(NamedTuple):
    status: str
    detail: str


class Step(NamedTuple):
    name: str
    run: Callable[[Machine], Outcome]
    share: float  # the most that it may take of the whole time
    needs: tuple[str, ...] = ()  # modules
    is_vital: bool = False  # if it fails, the later steps do not run

    def missing(self) -> list[str]:
        return [module for module in self.needs if not _is_installed(module)]


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def by_status(finished: Finished, success: str = PASSED, detail: str = "") -> Outcome:
    statuses = {0: success, SKIPPED_STATUS: SKIPPED, None: TIMED_OUT}
    return Outcome(statuses.get(finished.status, FAILED), detail or finished.last_line)


def variants(machine: Machine) -> Outcome:
    patience = REHEARSAL_PATIENCE_SECONDS if machine.is_rehearsal else VARIANT_PATIENCE_SECONDS
    return by_status(machine.python("gpu_check.variants", patience, *machine.variants))


def framework(tests: str, machine: Machine) -> Outcome:
    """It passes only if every test that is meant for a GPU has run."""
    report = machine.scratch / "tests.xml"
    options = ("-v", "-rs", "--tb=short", "-m", "not exhaustive", "-p", "gpu_check.without_compiler")
    finished = machine.python("pytest", f"tests/{tests}", *options, f"--junitxml={report}")
    if finished.status != 0:
        return by_status(finished, detail=finished.last_line.strip("= "))
    cases = list(ElementTree.parse(report).iter("testcase"))
    skips = [skip.get("message", "") for case in cases for skip in case.iter("skipped")]
    passed = len(cases) - len(skips)
    if unmet := sorted({reason for reason in skips if "emulator" not in reason or not passed}):
        return Outcome(SKIPPED, f"{'; '.join(unmet)} ({passed} other tests were right)")
    return Outcome(PASSED, f"{passed} tests")


def calibration(machine: Machine) -> Outcome:
    cases = importlib.import_module("emulator.calibration.cases").CASES
    capability = machine.device.gpu.capability
    names = {gpu.name for gpu in GPUS.values() if gpu.capability == capability}
    kinds = {case.gpu for case in cases if case.gpu.partition(":")[0] in names}
    if not kinds:
        return Outcome(SKIPPED, "no peer's kernel is written for this kind of GPU")
    finished = machine.python("emulator.calibration.run", min(kinds))
    runs = [
        json.loads(line)
        for line in finished.output.splitlines()
        if line.startswith('{"case"') and line[-1] == "}"
    ]
    skipped = {run["case"]: run["skipped"] for run in runs if "skipped" in run}
    wrong = sorted({run["case"] for run in runs if run.get("error")})
    exact = {run["case"] for run in runs}.difference(skipped, wrong)
    detail = f"{len(exact)} of {sum(case.gpu == min(kinds) for case in cases)} kernels are exact"
    if wrong:
        return Outcome(FAILED, f"{detail}; {wrong[0]} is the first that is not")
    if finished.status not in (0, SKIPPED_STATUS):
        detail += f"; {finished.last_line}"
    lines = (f"skipped {name}: {why}" for name, why in skipped.items())
    return by_status(finished, detail="\n  ".join([detail, *lines]))


def probe(name: str, machine: Machine) -> Outcome:
    return by_status(machine.python("gpu_check.probes", name))


def sanitizer(machine: Machine) -> Outcome:
    tool = installed_tool("compute-sanitizer")
    if tool is None:
        return Outcome(SKIPPED, "compute-sanitizer is not installed")
    if machine.is_rehearsal:
        return Outcome(SKIPPED, "compute-sanitizer needs NVIDIA's driver")
    return sanitize(str(tool), machine)


def sanitize(tool: str, machine: Machine) -> Outcome:
    kernels = [variant.kernel for variant in variants_to_check(machine.device, machine.variants or [""])]
    names = {kernel.template: kernel.name for kernel in kernels}.values()
    # The loader asks the driver questions to which an error is an answer.
    options = ("--tool=memcheck", "--report-api-errors=no", "--print-limit=20", "--error-exitcode=9")
    finished = machine.run(tool, *options, sys.executable, "-m", "tilewright", "check", "--only", *names)
    if "Device not supported" in finished.output:
        return Outcome(SKIPPED, "compute-sanitizer does not support this device")
    if finished.status == 0 and "ERROR SUMMARY: 0 errors" not in finished.output:
        return Outcome(SKIPPED, f"compute-sanitizer gave no verdict: {finished.last_line}")
    return by_status(finished, detail=f"{len(names)} templates: {finished.last_line.strip('= ')}")


def _limits(machine: Machine) -> list[object]:
    return ["--seconds", max(math.floor(machine.seconds_left - LAST_ROW_SECONDS), 1)]


def bench_results(folder: Path) -> dict[str, Any]:
    return (
        json.loads((folder / FILE_NAME).read_text(encoding="utf-8")) if (folder / FILE_NAME).exists() else {}
    )


def bench_outcome(finished: Finished, machine: Machine, folder: Path) -> Outcome:
    found = bench_results(folder)
    rows = found.get("rows", [])
    if failed := [row for row in rows if row["failure"]]:
        return Outcome(FAILED, f"{failed[0]['op']} {failed[0]['row']}: {failed[0]['failure']}")
    if finished.status or not found:
        return by_status(finished, FAILED)
    done = sum(bool(row["checked"]) for row in rows)
    if machine.is_rehearsal:
        return by_status(finished, REHEARSED, f"{done} of {found['planned']} rows checked")
    detail = f"{done} of {found['planned']} rows timed"
    if not found["ratios"]:
        detail += ", but no peer ran beside them"
    for op, ratio in found["ratios"].items():
        detail += f"; {op} {ratio['geometric_mean']:.2f}x the fastest peer, {ratio['worst']:.2f}x at worst"
    if finished.status is None:
        detail += "; the row in hand was stopped at the deadline"
    if len(rows) < found["planned"]:
        detail += "; another run with the same --results goes on from here"
    return Outcome(MEASURED, detail) if done else by_status(finished, SKIPPED, detail)


def bench(machine: Machine, folder: Path, *arguments: object) -> Outcome:
    finished = machine.python("tilewright", "bench", *arguments, "--output", folder, *_limits(machine))
    return bench_outcome(finished, machine, folder)


def benchmark(machine: Machine) -> Outcome:
    has_own_rows = any(not word.startswith("--op=") for word in machine.rows)
    bundled = [ROOT / CHOSEN_ROWS] if (ROOT / CHOSEN_ROWS).exists() and not has_own_rows else []
    return bench(machine, machine.results, *bundled, *machine.rows)


def tuning(machine: Machine) -> Outcome:
    gpu = machine.device.gpu
    # It goes on from what the project has, so the file that it leaves can replace the project's.
    known = measurements.load_gpu([MEASUREMENTS, machine.results], gpu)
    if known.results:
        known.save(machine.results)
    finished = machine.python("generator.tune", "--measurements", machine.results, *_limits(machine))
    found = measurements.load_gpu([machine.results], gpu).results
    new = {key: result for key, result in found.items() if key not in known.results}
    timed = {key.problem for key, result in new.items() if result.ok}
    detail = (
        f"{len(timed)} more rows timed, {sum(not result.ok for result in new.values())} candidates dropped"
    )
    if finished.status:
        trouble = (line for line in finished.output.splitlines() if line.startswith(("dropped", "skipped")))
        detail += f"; {next(trouble, finished.last_line)}"
    return by_status(finished, REHEARSED if machine.is_rehearsal else MEASURED, detail)


def _probe(name: str, share: float) -> Step:
    return Step(name, functools.partial(probe, name), share, ("cuda.bindings",))


def _framework(name: str, tests: str, share: float, module: str) -> Step:
    return Step(name, functools.partial(framework, tests), share, ("pytest", module))


STEPS = (
    Step("variants", variants, 0.25),
    _probe("chain", 0.04),
    Step("benchmark", benchmark, 0.35),
    _framework("torch", "runtime/frameworks/test_torch_device.py", 0.12, "torch"),
    _framework("torch-ops", "torch/test_on_gpu.py", 0.2, "torch"),
    _framework("cupy", "runtime/test_cupy.py", 0.07, "cupy"),
    _framework("jax", "runtime/frameworks/test_jax.py", 0.1, "jax"),
    _framework("jax-ops", "runtime/frameworks/test_jax_ops.py", 0.15, "jax"),
    _probe("tma-store", 0.04),
    *(_probe(name, 0.02) for name in map_probes.PROBES),
    _probe("first-load", 0.04),
    Step("calibration", calibration, 0.2, ("triton",)),
    Step("sanitizer", sanitizer, 0.12),
    Step("tuning", tuning, 1),
)
