"""What a rehearsal of `make gpu-check` does not reach: timeouts, broken steps, other tools' verdicts."""

import sys
import time
from pathlib import Path

import pytest

from emulator.environments import TORCH_PYTHON
from gpu_check import steps
from gpu_check.machine import Finished, Machine
from gpu_check.run import run_steps
from gpu_check.steps import Outcome, Step
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device


@pytest.fixture
def machine(tmp_path):
    machine = Machine(get_device(0), tmp_path, tmp_path / "scratch")
    machine.deadline += 300
    return machine


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_a_command_is_stopped_at_its_deadline_with_its_children(machine):
    machine.deadline = time.monotonic() + 2
    finished = machine.run("sh", "-c", "sleep 600 & echo $!; wait")
    assert finished.status is None and finished.output in machine.log.read_text()
    patience = time.monotonic() + 10
    while is_running(finished.last_line):
        assert time.monotonic() < patience


def test_a_step_that_breaks_or_cannot_run_neither_passes_nor_stops_the_rest(machine, tmp_path):
    def sound(machine):
        return Outcome(steps.PASSED, "fine")

    chosen = [
        Step("broken", lambda machine: 1 / 0, 0.5),
        Step("unmet", sound, 0.5, ("no_such.module",)),
        Step("hurried", sound, 0.001),
        Step("sound", sound, 0.5),
    ]
    outcomes = run_steps(chosen, machine, 60, tmp_path / "summary.txt")
    assert [outcome.status for outcome in outcomes] == ["FAILED", "skipped", "skipped", "passed"]
    assert "this Python has no no_such.module" in (tmp_path / "summary.txt").read_text()


def test_a_framework_whose_tests_did_not_all_run_is_skipped(machine, emulator):
    status, detail = steps.framework("test_cupy.py", machine)
    assert status == "skipped" and detail.startswith("needs CuPy and a GPU")
    log = machine.log.read_text()
    assert " PASSED" in log and "deselected" in log


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_frameworks_tests_run_by_themselves(machine, emulator, monkeypatch, name):
    monkeypatch.setattr(sys, "executable", str(TORCH_PYTHON))
    status, detail = next(step for step in steps.STEPS if step.name == name).run(machine)
    assert status == "skipped" and "and a GPU" in detail, machine.log.read_text()


@pytest.mark.parametrize(
    ("error", "status", "expected"),
    [
        ("null", 0, "passed"),
        ('"1 of 2 are wrong"', 0, "FAILED"),
        ("null", 77, "skipped"),
        ("null", None, "TIMED OUT"),
    ],
)
def test_the_peers_outcomes_are_read(machine, monkeypatch, error, status, expected):
    printed = f'a warning\n{{"case": "one", "error": {error}}}\n{{"case": "cut sh'
    monkeypatch.setattr(machine, "python", lambda *command: Finished(status, printed))
    assert steps.calibration(machine).status == expected


@pytest.mark.parametrize(
    ("printed", "status", "expected"),
    [
        ("========= ERROR SUMMARY: 0 errors", 0, "passed"),
        ("========= ERROR SUMMARY: 3 errors", 9, "FAILED"),
        ("========= Error: Device not supported", 1, "skipped"),
        ("========= Target application terminated before first instrumented API call", 0, "skipped"),
    ],
)
def test_the_sanitizers_verdict_is_read(machine, tmp_path, printed, status, expected):
    tool = tmp_path / "sanitizer"
    tool.write_text(f"#!/bin/sh\necho '{printed}'\nexit {status}\n")
    tool.chmod(0o755)
    assert steps.sanitize(str(tool), machine).status == expected
    command = machine.log.read_text().splitlines()[1]
    variants = library.shipped().variants_on(machine.device)
    names = command.partition(f"{sys.executable} -m tilewright check --only ")[2].split()
    assert sorted(variants[name].kernel.template for name in names) == sorted(
        {variant.kernel.template for variant in variants.values()}
    )
