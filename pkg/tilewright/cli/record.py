"""Runs a Python program, and writes the problems that it calls as a workload."""

from __future__ import annotations

import argparse
import atexit
import sys
from pathlib import Path

from tilewright.cli._program import require_runnable, run_as_main
from tilewright.cli._recording import Recording
from tilewright.errors import Error
from tilewright.runtime import launch_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -o FILE (script.py | -m module) [argument ...]"
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="a new CSV file")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")


def run(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    require_runnable(program, options.is_module)
    recording = Recording(options.output)
    launch_plan.OBSERVERS.append(recording.add)
    # The first handler runs last: after the program's threads have ended, and after its own handlers.
    atexit.register(recording.finish)

    try:
        run_as_main(program, options.is_module)
    except Error as error:
        # It is the program's failure, not this command's, so it keeps its traceback.
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0
