"""What a rehearsal of `make gpu-check` does not reach: timeouts, broken steps, other tools' verdicts."""

import sys
import time
from pathlib import Path

import pytest

from emulator.environments import TORCH_PYTHON
from gpu_check import steps
from gpu_check.edit_loop import describe_times
from gpu_check.machine import MOST_LOGGED, Finished, Machine
from gpu_check.run import run_steps
from gpu_check.steps import Outcome, Step
from tilewright.measure.bench.results import OURS, OURS_WITHOUT_PDL, Comparison, Results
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


def test_the_log_keeps_both_ends_of_a_flood(machine):
    finished = machine.run("seq", 1_000_000)
    log = machine.log.read_text()
    assert finished.last_line == "1000000" and len(log) < MOST_LOGGED + 100
    assert "\n1\n2\n" in log and log.split()[-1] == "1000000"


def test_on_a_gpu_the_frameworks_tests_never_turn_to_the_emulator(machine, emulator):
    machine.is_rehearsal = False
    status, detail = steps.framework("runtime/test_cupy.py", machine)
    assert status == "FAILED" and "REQUIRE_GPU" in detail


def save_times(folder, ours_us):
    medians = {OURS: ours_us - 1, OURS_WITHOUT_PDL: ours_us, "cuBLAS": 12.0}
    row = Comparison("", "matmul", "m=1 n=2 k=3", variant="mine", checked=True, median_us=medians)
    Results("a GPU", 2, rows=[row]).save(folder)
    return folder


@pytest.mark.parametrize("status", [0, None])
def test_a_benchmark_that_is_cut_short_reports_what_it_has(machine, tmp_path, status):
    machine.is_rehearsal = False
    outcome = steps.bench_outcome(Finished(status, ""), machine, save_times(tmp_path, 10.0))
    assert outcome.status == "measured" and outcome.detail.startswith("1 of 2 rows timed; matmul 1.20x")
    assert "goes on from here" in outcome.detail and ("deadline" in outcome.detail) == (status is None)


def test_an_edit_is_compared_with_the_unedited_variant(tmp_path):
    (line,) = describe_times(save_times(tmp_path / "unedited", 10.0), edited=save_times(tmp_path, 8.0))
    assert line.startswith("matmul m=1 n=2 k=3 on mine: Tilewright 9.0 us") and "cuBLAS 12.0 us" in line
    assert "the edit is 1.250x as fast" in line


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
    status, detail = steps.framework("runtime/test_cupy.py", machine)
    assert status == "skipped" and detail.startswith("needs CuPy and a GPU")
    log = machine.log.read_text()
    assert " PASSED" in log and "deselected" in log


@pytest.mark.parametrize(
    "name",
    [
        "torch",
        "jax",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("torch-ops", "jax-ops")),
    ],
)
def test_a_frameworks_tests_run_by_themselves(machine, emulator, monkeypatch, name):
    monkeypatch.setattr(sys, "executable", str(TORCH_PYTHON))
    status, detail = next(step for step in steps.STEPS if step.name == name).run(machine)
    assert status == "skipped" and detail.startswith("needs CUDA"), machine.log.read_text()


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
