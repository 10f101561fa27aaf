"""Runs a Python program, and writes the problems that it calls as a workload."""

from __future__ import annotations

import argparse
import atexit
import csv
import os
import select
import sys
import threading
from pathlib import Path

from tilewright import registry
from tilewright.cli._program import require_runnable, run_as_main
from tilewright.core.call import Call
from tilewright.core.kernel import Problem
from tilewright.core.row import Row
from tilewright.errors import Error, ShapeError
from tilewright.runtime import launch_plan

LEFT_OUT = "# left out: "
NEAR = "near "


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


class Recording:
    """Each row is appended as it appears, so the file is a workload however the program ends."""

    def __init__(self, path: Path) -> None:
        self._path, self._process = path.absolute(), os.getpid()
        self._seen: set[object] = set()
        self._lock = threading.Lock()
        self._forks = _Forks()
        columns = (column for op in registry.workload_samples().values() for column in op.row.columns())
        self._columns = list(dict.fromkeys(("name", "op", *columns)))
        try:
            _write(self._path, "x", [self._columns])
        except FileExistsError:
            raise ShapeError(f"{path} exists; delete it, or name another: WORKLOAD= takes several") from None
        except OSError as error:
            raise ShapeError(f"cannot write {path}: {error.strerror}") from None

    def add(self, problem: Problem, call: Call) -> None:
        # Such as a tensor map's load, which has nothing to tune.
        if problem.op not in registry.workload_samples():
            return
        try:
            row = _row_for(problem, call)
        except Error as error:
            self._append(problem.key, [f"{LEFT_OUT}{problem.key}: {error}"])
            return
        is_exact = [lowered.key for lowered in row.call().lower().problems] == [problem.key]
        cells = {"name": "" if is_exact else NEAR + problem.key, "op": problem.op, **row.cells()}
        self._append(row, [cells.get(column, "") for column in self._columns])

    def _append(self, identity: object, line: list[str]) -> None:
        with self._lock:
            if identity not in self._seen:
                self._seen.add(identity)
                try:
                    _write(self._path, "a", [line])
                except OSError as error:
                    _say(f"a row is lost, as {self._path} cannot be written: {error.strerror}")

    def finish(self) -> None:
        """A forked child has added its rows to the same file, and leaves the rest to its parent."""
        if os.getpid() == self._process:
            with self._lock:
                launch_plan.OBSERVERS.remove(self.add)
                try:
                    if self._forks.outlive_us():
                        _say(f"a forked process is still running, and goes on adding rows to {self._path}")
                    else:
                        self._tidy()
                except OSError as error:
                    _say(f"cannot finish {self._path}: {error.strerror}")

    def _tidy(self) -> None:
        """Drops the columns that no row uses, and says what the file holds."""
        with self._path.open(encoding="utf-8", newline="") as file:
            lines = [line for line in dict.fromkeys(map(tuple, csv.reader(file))) if line[1:2] != ("op",)]
        rows, comments = [line for line in lines if len(line) > 1], [line for line in lines if len(line) == 1]
        for (comment,) in comments:
            _say(comment.removeprefix("# "))
        if not rows:
            self._path.unlink()
            _say(f"no problem was recorded, so there is no {self._path}. A spawned process is not recorded")
            return
        used = [column for column in zip(self._columns, *rows, strict=False) if any(column[1:])]
        tidied = self._path.with_name(f".{self._path.name}.{self._process}")
        _write(tidied, "w", [*map(list, zip(*used, strict=True)), *map(list, comments)])
        tidied.replace(self._path)
        near = sum(row[0].startswith(NEAR) for row in rows)
        remark = f" ({near} near the call: see the name column)" if near else ""
        _say(f"wrote {len(rows)} row{'s' * (len(rows) > 1)} to {self._path}{remark}")


class _Forks:
    """Each forked descendant inherits a pipe's writing end, so the pipe ends only when all of them have."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()

    def outlive_us(self) -> bool:
        os.close(self._writing)
        has_ended, _, _ = select.select([self._reading], [], [], 0)
        return not has_ended


def _row_for(problem: Problem, call: Call) -> Row:
    kind = registry.workload_samples()[problem.op].row
    # What the build would refuse to read, such as a size of 0, is refused here.
    row = kind.parse(kind.nearest(problem, call).cells())
    row.call().lower()
    return row


def _write(path: Path, mode: str, lines: list[list[str]]) -> None:
    with path.open(mode, encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(lines)


def _say(message: str) -> None:
    print(f"tilewright: {message}", file=sys.stderr)
