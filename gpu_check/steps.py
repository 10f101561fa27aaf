"""The steps of the check, most valuable first. One that cannot run says so, and never passes."""

from __future__ import annotations

import functools
import importlib.util
import json
import math
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple
from xml.etree import ElementTree

from generator import MEASUREMENTS
from gpu_check import SKIPPED_STATUS, map_probes
from gpu_check.machine import Finished, Machine
from tilewright.cli.check import variants_to_check
from tilewright.hardware import GPUS
from tilewright.runtime import measurements

PASSED, FAILED, SKIPPED, TIMED_OUT = "passed", "FAILED", "skipped", "TIMED OUT"
MEASURED, REHEARSED = "measured", "rehearsed"

# The row in hand when a step stops taking new ones has this long to end.
LAST_ROW_SECONDS = 12
# The emulator runs one call of each row, and takes its time.
REHEARSAL_EFFORT, REHEARSAL_PATIENCE_SECONDS = ("--effort", 2, 1), 300
VARIANT_PATIENCE_SECONDS = 15


class Outcome(NamedTuple):
    status: str
    detail: str


class Step(NamedTuple):
    name: str
    run: Callable[[Machine], Outcome]
    share: float  # the most that it may take of the whole time
    needs: tuple[str, ...] = ()  # modules

    def missing(self) -> list[str]:
        return [module for module in self.needs if not _is_installed(module)]


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _by_status(finished: Finished, success: str = PASSED, detail: str = "") -> Outcome:
    statuses = {0: success, SKIPPED_STATUS: SKIPPED, None: TIMED_OUT}
    return Outcome(statuses.get(finished.status, FAILED), detail or finished.last_line)


def variants(machine: Machine) -> Outcome:
    patience = REHEARSAL_PATIENCE_SECONDS if machine.is_rehearsal else VARIANT_PATIENCE_SECONDS
    return _by_status(machine.python("gpu_check.variants", patience))


def framework(tests: str, machine: Machine) -> Outcome:
    """It passes only if every test that is meant for a GPU has run."""
    report = machine.scratch / "tests.xml"
    options = ("-v", "-rs", "--tb=short", "-p", "gpu_check.without_compiler", f"--junitxml={report}")
    finished = machine.python("pytest", f"tests/runtime/{tests}", *options)
    if finished.status != 0:
        return _by_status(finished, detail=finished.last_line.strip("= "))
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
    ran, wrong = {run["case"] for run in runs}, sorted({run["case"] for run in runs if run["error"]})
    detail = f"{len(ran) - len(wrong)} of {sum(case.gpu == min(kinds) for case in cases)} kernels are exact"
    if wrong:
        return Outcome(FAILED, f"{detail}; {wrong[0]} is the first that is not")
    if finished.status:
        remarks = (line for line in finished.output.splitlines() if " could not run " in line)
        detail += f"; {next(remarks, finished.last_line)}"
    return _by_status(finished, detail=detail)


def probe(name: str, machine: Machine) -> Outcome:
    return _by_status(machine.python("gpu_check.probes", name))


def sanitizer(machine: Machine) -> Outcome:
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if tool is None:
        return Outcome(SKIPPED, "compute-sanitizer is not installed")
    if machine.is_rehearsal:
        return Outcome(SKIPPED, "compute-sanitizer needs NVIDIA's driver")
    return sanitize(tool, machine)


def sanitize(tool: str, machine: Machine) -> Outcome:
    kernels = [variant.kernel for variant in variants_to_check(machine.device)]
    names = {kernel.template: kernel.name for kernel in kernels}.values()
    # The loader asks the driver questions to which an error is an answer.
    options = ("--tool=memcheck", "--report-api-errors=no", "--print-limit=20", "--error-exitcode=9")
    finished = machine.run(tool, *options, sys.executable, "-m", "tilewright", "check", "--only", *names)
    if "Device not supported" in finished.output:
        return Outcome(SKIPPED, "compute-sanitizer does not support this device")
    if finished.status == 0 and "ERROR SUMMARY: 0 errors" not in finished.output:
        return Outcome(SKIPPED, f"compute-sanitizer gave no verdict: {finished.last_line}")
    return _by_status(finished, detail=f"{len(names)} templates: {finished.last_line.strip('= ')}")


def _timed(machine: Machine, module: str, *arguments: object) -> Finished:
    limits = ("--seconds", math.floor(machine.seconds_left - LAST_ROW_SECONDS))
    effort = REHEARSAL_EFFORT if machine.is_rehearsal else ()
    return machine.python(module, *arguments, *limits, *effort, prints_times=True)


def benchmark(machine: Machine) -> Outcome:
    saved = machine.timings / "bench.json"
    saved.unlink(missing_ok=True)
    finished = _timed(machine, "benchmarks.versus", "--output", machine.timings)
    if not saved.exists():
        return _by_status(finished, FAILED)
    found = json.loads(saved.read_text(encoding="utf-8"))
    detail = f"{sum(bool(row['median_us']) for row in found['rows'])} of {found['planned']} rows timed"
    if failed := [row for row in found["rows"] if row["failure"]]:
        return Outcome(FAILED, f"{detail}; {failed[0]['op']} {failed[0]['row']}: {failed[0]['failure']}")
    if not found["ratios"]:
        detail += ", but no peer ran beside them"
    for op, ratio in found["ratios"].items():
        detail += f"; {op} {ratio['geometric_mean']:.2f}x the fastest peer, {ratio['worst']:.2f}x at worst"
    return _by_status(finished, REHEARSED if machine.is_rehearsal else MEASURED, detail)


def tuning(machine: Machine) -> Outcome:
    gpu = machine.device.gpu
    # It goes on from what the project has, so the file that it leaves can replace the project's.
    known = measurements.load_gpu([MEASUREMENTS, machine.timings], gpu)
    if known.results:
        known.save(machine.timings)
    patience = ("--patience", REHEARSAL_PATIENCE_SECONDS) if machine.is_rehearsal else ()
    finished = _timed(machine, "generator.tune", "--measurements", machine.timings, *patience)
    found = measurements.load_gpu([machine.timings], gpu).results
    new = {key: result for key, result in found.items() if key not in known.results}
    timed = {key.problem for key, result in new.items() if result.ok}
    detail = (
        f"{len(timed)} more rows timed, {sum(not result.ok for result in new.values())} candidates dropped"
    )
    if finished.status:
        trouble = (line for line in finished.output.splitlines() if line.startswith(("dropped", "skipped")))
        detail += f"; {next(trouble, finished.last_line)}"
    return _by_status(finished, REHEARSED if machine.is_rehearsal else MEASURED, detail)


STEPS = (
    Step("variants", variants, 0.25),
    Step("torch", functools.partial(framework, "frameworks/test_torch_device.py"), 0.12, ("pytest", "torch")),
    Step("cupy", functools.partial(framework, "test_cupy.py"), 0.07, ("pytest", "cupy")),
    Step("jax", functools.partial(framework, "frameworks/test_jax.py"), 0.1, ("pytest", "jax")),
    Step("calibration", calibration, 0.16, ("triton",)),
    Step("tma-store", functools.partial(probe, "tma-store"), 0.04, ("cuda.bindings",)),
    *(Step(name, functools.partial(probe, name), 0.02, ("cuda.bindings",)) for name in map_probes.PROBES),
    Step("first-load", functools.partial(probe, "first-load"), 0.04, ("cuda.bindings",)),
    Step("sanitizer", sanitizer, 0.12),
    Step("benchmark", benchmark, 0.35, ("cuda.bindings",)),
    Step("tuning", tuning, 1, ("cuda.bindings",)),
)
