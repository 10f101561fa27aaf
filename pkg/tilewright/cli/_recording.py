"""The file that `record` writes. It is a workload at every moment, however the program ends."""

from __future__ import annotations

import csv
import io
import os
import select
import shlex
import sys
import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilewright import registry
from tilewright.core.call import Call
from tilewright.core.kernel import Problem
from tilewright.core.row import Row, row_op_of
from tilewright.errors import Error, ShapeError
from tilewright.runtime import launch_plan

LEFT_OUT = "# left out: "
NEAR = "near "
# Spaces at the end of a line whose row may grow, so that its larger numbers fit in the same place.
SPARE_BYTES = 40


class Place(NamedTuple):
    offset: int
    nbytes: int


@dataclass(eq=False)
class Line:
    name: str
    op: str
    row: Row
    place: Place | None = None


class Lines:
    """Distinct rows, in the order of their first calls. The stages of a growing problem share a line."""

    def __init__(self) -> None:
        self._families: dict[Hashable, list[Line]] = {}
        self.in_order: dict[Line, None] = {}

    def add(self, new: Line) -> tuple[Line | None, list[Line]]:
        """Gives the line that is new or has grown, if any is, and those that it has absorbed."""
        family = self._families.setdefault((new.op, new.row.family or new.row), [])
        if any(line.row in (new.row, line.row.joined(new.row)) for line in family):
            return None, []
        # A row that has grown may reach others that the new one alone would not.
        row, reached = new.row, []
        while near := next((one for one in family if one not in reached and one.row.joined(row)), None):
            row = near.row.joined(row) or row
            reached.append(near)
        if not reached:
            family.append(new)
            self.in_order[new] = None
            return new, []
        first, *absorbed = sorted(reached, key=family.index)
        first.row = row
        for line in absorbed:
            family.remove(line)
            del self.in_order[line]
        return first, absorbed


class Recording:
    """A row is appended as it appears, and is written over as it grows."""

    def __init__(self, path: Path) -> None:
        self._path, self._process = path.absolute(), os.getpid()
        self._start_afresh()
        # Two processes must not write over one line, so a forked child has lines of its own.
        os.register_at_fork(after_in_child=self._start_afresh)
        self._forks = _Forks()
        columns = (column for op in registry.workload_samples().values() for column in op.row.columns())
        self._columns = list(dict.fromkeys(("name", "op", *columns)))
        try:
            with self._path.open("xb") as file:
                file.write(_as_csv([self._columns]))
        except FileExistsError:
            raise ShapeError(f"{path} exists; delete it, or name another: WORKLOAD= takes several") from None
        except OSError as error:
            raise ShapeError(f"cannot write {path}: {error.strerror}") from None

    def _start_afresh(self) -> None:
        self._lines, self._lock = Lines(), threading.Lock()
        self._left_out: set[str] = set()

    def add(self, problem: Problem, call: Call) -> None:
        # Such as a tensor map's load, which has nothing to tune.
        if problem.op not in registry.workload_samples():
            return
        with self._lock:
            try:
                self._note(problem, call)
            except OSError as error:
                _say(f"a row is lost, as {self._path} cannot be written: {error.strerror}")

    def _note(self, problem: Problem, call: Call) -> None:
        try:
            new = line_for(problem, call)
        except Error as error:
            if problem.key not in self._left_out:
                self._left_out.add(problem.key)
                self._append(_as_csv([[f"{LEFT_OUT}{problem.key}: {error}"]]))
            return
        line, absorbed = self._lines.add(new)
        if line:
            text = _as_csv([self._cells(line)])
            if line.place:
                self._write_over(line.place, text)
            else:
                line.place = self._append(
                    _widened(text, len(text) + SPARE_BYTES) if line.row.family else text
                )
        for place in filter(None, (other.place for other in absorbed)):
            self._write_over(place, b"\n")

    def _cells(self, line: Line) -> list[str]:
        cells = {"name": line.name, "op": line.op, **line.row.cells()}
        return [cells.get(column, "") for column in self._columns]

    def _append(self, text: bytes) -> Place:
        with self._path.open("ab", buffering=0) as file:
            file.write(text)
            return Place(file.tell() - len(text), len(text))

    def _write_over(self, place: Place, text: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(place.offset)
            file.write(_widened(text, place.nbytes))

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
                except Error as error:
                    _say(f"cannot finish {self._path}, which something else has changed: {error}")

    def _read_back(self) -> tuple[list[list[str]], list[str]]:
        """The rows of all the processes, joined; and the comments."""
        lines, comments, kinds = Lines(), [], registry.workload_samples()
        with self._path.open(encoding="utf-8", newline="") as file:
            for name, *cells in filter(None, csv.reader(file)):
                if cells and cells[0] in kinds:
                    row = kinds[cells[0]].row.parse(dict(zip(self._columns[1:], cells, strict=False)))
                    lines.add(Line(name, cells[0], row))
                elif name.startswith("#"):
                    comments.append(name)
        return list(map(self._cells, lines.in_order)), list(dict.fromkeys(comments))

    def _tidy(self) -> None:
        """Drops the columns that no row uses, and says what the file holds."""
        rows, comments = self._read_back()
        for comment in comments:
            _say(comment.removeprefix("# "))
        if not rows:
            self._path.unlink()
            _say(f"no problem was recorded, so there is no {self._path}. A spawned process is not recorded")
            return
        used = [column for column in zip(self._columns, *rows, strict=True) if any(column[1:])]
        tidied = self._path.with_name(f".{self._path.name}.{self._process}")
        tidied.write_bytes(_as_csv([*zip(*used, strict=True), *([comment] for comment in comments)]))
        tidied.replace(self._path)
        near = sum(row[0].startswith(NEAR) for row in rows)
        remark = f" ({near} near the call: see the name column)" if near else ""
        _say(f"wrote {len(rows)} row{'s' * (len(rows) > 1)} to {self._path}{remark}")
        _say(f"to tune a wheel for it: make wheel WORKLOAD={shlex.quote(f'default {self._path}')}")


class _Forks:
    """Each forked descendant inherits a pipe's writing end, so the pipe ends only when all of them have."""

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()

    def outlive_us(self) -> bool:
        os.close(self._writing)
        has_ended, _, _ = select.select([self._reading], [], [], 0)
        return not has_ended


def line_for(problem: Problem, call: Call) -> Line:
    op = row_op_of(problem)
    kind = registry.workload_samples()[op].row
    # What the build would refuse to read, such as a size of 0, is refused here.
    row = kind.parse(kind.nearest(problem, call).cells())
    return Line("" if row.lowers_to(problem) else NEAR + problem.key, op, row)


def _as_csv(lines: Iterable[Iterable[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


def _widened(line: bytes, nbytes: int) -> bytes:
    return line[:-1].ljust(nbytes - 1) + b"\n"


def _say(message: str) -> None:
    print(f"tilewright: {message}", file=sys.stderr)
