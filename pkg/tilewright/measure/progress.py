"""A progress bar under the lines that a run prints. It is drawn only on a terminal."""

from __future__ import annotations

import shutil
import sys
import time

BAR_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, total: int) -> None:
        self._total, self._done, self._started = total, 0, time.monotonic()
        self._doing = ""

    def __enter__(self) -> Progress:
        self._draw(self._bar())
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def show(self, doing: str) -> None:
        self._doing = doing
        self._draw(self._bar())

    def say(self, line: str, finished: int = 0) -> None:
        """Prints a line, and counts that many more rows as finished."""
        self._done += finished
        self._draw("")
        print(line, flush=True)
        self.show("")

    def _bar(self) -> str:
        filled = BAR_WIDTH * self._done // max(self._total, 1)
        text = f"[{'#' * filled:.<{BAR_WIDTH}}] {self._done}/{self._total}"
        if self._done:
            text += f", {(time.monotonic() - self._started) * (self._total / self._done - 1):.0f} s left"
        return f"{text}  {self._doing}"

    def _draw(self, text: str) -> None:
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(_ERASE_LINE + text[:width], end="", file=sys.stderr, flush=True)
