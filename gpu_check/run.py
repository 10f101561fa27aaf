"""Checks and measures this machine's first GPU, saving as it goes. Each step has a timeout."""

from __future__ import annotations

import argparse
import signal
import sys
import time
import traceback
from pathlib import Path

from generator import ROOT
from gpu_check import sources
from gpu_check.edit_loop import Round
from gpu_check.machine import Machine
from gpu_check.steps import FAILED, SKIPPED, STEPS, TIMED_OUT, Outcome, Step
from tilewright.cli import info
from tilewright.errors import Error
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device

MINUTES = 7.5
SHORTEST_STEP_SECONDS = 5
REHEARSAL = "REHEARSAL on the emulator: nothing below is of hardware, and nothing is timed."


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
        if step.is_vital and outcome.status in (FAILED, TIMED_OUT):
            break
    say("")
    return outcomes


def parse_arguments() -> argparse.Namespace:
    names = [step.name for step in STEPS]
    parser = argparse.ArgumentParser(prog="python gpu-check.zip", description=__doc__, allow_abbrev=False)
    parser.add_argument("--results", type=Path, default=Path("gpu-check-results"), help="a folder")
    parser.add_argument("--minutes", type=float, default=MINUTES, help=f"in all; by default {MINUTES}")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="STEP", help=" ".join(names)
    )
    either.add_argument(
        "--rebuild",
        nargs="+",
        metavar="NAME",
        help="in place of the steps: compile these variants from the checkout, check them and time them",
    )
    parser.add_argument("--variant", nargs="+", default=[], metavar="TEXT", help="check only those so named")
    parser.add_argument("--op", nargs="+", default=[], help="benchmark only the rows of these ops")
    parser.add_argument(
        "--row", action="append", default=[], help='a row to time: "matmul m=16 n=4096 k=4096"'
    )
    parser.add_argument("--workload", nargs="+", type=Path, default=[], metavar="CSV", help="rows to time")
    options = parser.parse_args()
    if options.rebuild and (options.variant or options.op):
        parser.error("--rebuild names its own variants and op, so it takes neither --variant nor --op")
    return options


def chosen_steps(options: argparse.Namespace, checkout: Path | None) -> list[Step]:
    """It refuses to report on older source than the checkout's, as if that were the checkout's."""
    changed = sources.changed(ROOT, checkout) if checkout else []
    remedy = "run `make gpu-bundle ARCHS=...` where there is a network, and carry the new bundle here"
    if not options.rebuild:
        if changed:
            raise Error(
                f"the checkout differs from the bundle in {sources.some_of(changed)}: {remedy}. "
                "To compile, check and time an edited variant here, add --rebuild NAME"
            )
        return [step for step in STEPS if step.name in options.only]
    if checkout is None:
        raise Error("--rebuild compiles a checkout's templates: put the bundle in that checkout's build/")
    if native := [name for name in changed if name.startswith(sources.NATIVE)]:
        raise Error(f"the bundle's C modules were not compiled from this {sources.some_of(native)}: {remedy}")
    return Round(checkout, options.rebuild).steps()


def main(checkout: Path | None = None) -> int:
    options = parse_arguments()
    try:
        steps = chosen_steps(options, checkout)
        library.shipped().variants_on(device := get_device(0))
        options.results.mkdir(parents=True, exist_ok=True)
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows = [str(path.resolve()) for path in options.workload]
    rows += [*(f"--row={row}" for row in options.row), *(f"--op={op}" for op in options.op)]
    machine = Machine(device, options.results.resolve(), variants=options.variant, rows=rows)
    try:
        outcomes = run_steps(steps, machine, 60 * options.minutes, options.results / "summary.txt")
    except KeyboardInterrupt:
        print(f"interrupted; what had finished is in {options.results}")
        return 130
    print(f"the results are in {options.results}")
    return 1 if any(outcome.status in (FAILED, TIMED_OUT) for outcome in outcomes) else 0
