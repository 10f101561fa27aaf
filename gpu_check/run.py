"""Checks and measures this machine's first GPU, saving as it goes. Each step has a timeout."""

from __future__ import annotations

import argparse
import signal
import sys
import time
import traceback
from pathlib import Path

from gpu_check.machine import Machine
from gpu_check.steps import FAILED, SKIPPED, STEPS, TIMED_OUT, Outcome, Step
from tilewright.cli import info
from tilewright.errors import Error
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device

MINUTES = 7.5
SHORTEST_STEP_SECONDS = 5
REHEARSAL = "REHEARSAL on the emulator: nothing below is of hardware, and no time is kept."


def attempt(step: Step, machine: Machine) -> Outcome:
    if missing := step.missing():
        return Outcome(SKIPPED, f"this Python has no {' or '.join(missing)}")
    if machine.seconds_left < SHORTEST_STEP_SECONDS:
        return Outcome(SKIPPED, "there was no time left")
    try:
        return step.run(machine)
    except Exception as error:
        # A mistake in one step must not cost the others their time on the GPU.
        traceback.print_exc()
        return Outcome(FAILED, f"the step itself broke: {error!r}")


def run_steps(steps: list[Step], machine: Machine, seconds: float, summary: Path) -> list[Outcome]:
    def say(line: str) -> None:
        print(line, flush=True)
        with summary.open("a", encoding="utf-8") as file:
            print(line, file=file)

    end = time.monotonic() + seconds
    say("\n".join([*([REHEARSAL] if machine.is_rehearsal else []), *info.describe(), ""]))
    outcomes = []
    for index, step in enumerate(steps):
        started = time.monotonic()
        share = step.share / min(sum(one.share for one in steps), 1) if steps[index + 1 :] else 1
        machine.deadline = min(started + share * seconds, end)
        outcomes.append(outcome := attempt(step, machine))
        say(f"{step.name:<12} {outcome.status:<10}{time.monotonic() - started:4.0f} s  {outcome.detail}")
    say("")
    return outcomes


def main() -> int:
    names = [step.name for step in STEPS]
    parser = argparse.ArgumentParser(prog="python gpu-check.zip", description=__doc__, allow_abbrev=False)
    parser.add_argument("--results", type=Path, default=Path("gpu-check-results"), help="a folder")
    parser.add_argument("--minutes", type=float, default=MINUTES, help=f"in all; by default {MINUTES}")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="STEP", help=" ".join(names)
    )
    options = parser.parse_args()
    try:
        library.shipped().variants_on(device := get_device(0))
        options.results.mkdir(parents=True, exist_ok=True)
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    steps, machine = (
        [step for step in STEPS if step.name in options.only],
        Machine(device, options.results.resolve()),
    )
    try:
        outcomes = run_steps(steps, machine, 60 * options.minutes, options.results / "summary.txt")
    except KeyboardInterrupt:
        print(f"interrupted; what had finished is in {options.results}")
        return 130
    print(f"the results are in {options.results}")
    return 1 if any(outcome.status in (FAILED, TIMED_OUT) for outcome in outcomes) else 0
