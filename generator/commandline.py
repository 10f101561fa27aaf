"""What the generator's commands share: their options, and ending without a traceback."""

from __future__ import annotations

import argparse
import io
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from generator import BuildError, measurements, workload
from tilewright.errors import Error
from tilewright.hardware import ARCHS, Arch, arch_named


def parser_for(description: str | None) -> argparse.ArgumentParser:
    """An empty value, which is what make passes for an unset variable, means the default."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--archs", default="", help=f"of {' '.join(ARCHS)}; by default all")
    parser.add_argument("--workload", default="", help="CSV files, or folders of them")
    parser.add_argument("--cuda", default="13", help="13, 12, or a toolkit's folder")
    parser.add_argument("--measurements", type=Path, default=measurements.DEFAULT, help="a folder")
    return parser


def archs_of(options: argparse.Namespace) -> list[Arch]:
    names = options.archs.replace(",", " ").replace(";", " ").split() or ARCHS
    return [arch_named(name) for name in dict.fromkeys(names)]


def workload_paths(text: str) -> list[Path]:
    if not text:
        return [workload.DEFAULT]
    # One path may hold spaces; otherwise they separate several.
    whole = Path(text).expanduser()
    return [whole] if whole.exists() else [Path(word).expanduser() for word in text.split()]


def entries_of(text: str) -> list[workload.Entry]:
    return workload.read(workload_paths(text))


def run(main: Callable[[], int | None]) -> NoReturn:
    # As an exception, a termination unwinds through the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A row's name may hold letters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main())
    except (BuildError, Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted; what had finished is kept", file=sys.stderr)
        sys.exit(130)
