"""What the generator's commands share: their options, and ending without a traceback."""

from __future__ import annotations

import argparse
import io
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from generator import MEASUREMENTS, WORKLOADS, BuildError
from generator.compile.toolchain import Toolchain, toolchain_for
from generator.inputs import gpus, own_kernels
from tilewright.cli.pipes import quiet_when_unread
from tilewright.errors import Error
from tilewright.hardware import ARCHS, Arch, arch_named, archs_for, with_built_in
from tilewright.measure import workload

# In WORKLOAD=, this word names the default workload.
DEFAULT = "default"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    """An empty value, which is what make passes for an unset variable, means the default."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--archs", default="", help=f"of {' '.join(ARCHS)}; by default all")
    parser.add_argument("--gpus", default="", help=f"a TOML file of more GPUs, or {gpus.THIS_MACHINE}")
    parser.add_argument("--kernels", default="", help="a folder of your own ops")
    parser.add_argument("--workload", default="", help=f"CSV files, folders of them, or the word {DEFAULT}")
    parser.add_argument("--cuda", default="13", help="13, 12, or a toolkit's folder")
    parser.add_argument("--measurements", type=Path, default=MEASUREMENTS, help="a folder")
    return parser


class Choices(NamedTuple):
    tools: Toolchain
    archs: list[Arch]
    entries: list[workload.Entry]


def choices_of(options: argparse.Namespace) -> Choices:
    own_kernels.adopt(options.kernels)
    tools = toolchain_for(options.cuda)
    return Choices(tools, archs_of(options, tools), entries_of(options.workload))


def archs_of(options: argparse.Namespace, tools: Toolchain) -> list[Arch]:
    """Those named; or else all that this toolchain has, with those of the described GPUs."""
    described = gpus.read(options.gpus)
    known = archs_for(with_built_in(described).values())
    named = dict.fromkeys(options.archs.replace(",", " ").replace(";", " ").split())
    archs = [arch_named(name, known) for name in named or known]
    for arch in (arch for arch in archs if arch.name not in tools.targets):
        if named or arch.gpus[0] in described:
            raise BuildError(f"{tools.name} cannot compile for {arch}: choose a newer toolchain with CUDA=")
        print(f"leaving out {arch}, which {tools.name} cannot compile for")
    return [arch for arch in archs if arch.name in tools.targets]


def workload_paths(text: str) -> list[Path]:
    """Spaces separate paths, unless they are inside one that stands alone or beside the word `default`."""
    if not text:
        return [WORKLOADS]
    if Path(text).expanduser().exists():
        return [Path(text).expanduser()]
    # A file or folder of that name keeps it.
    if DEFAULT in text.split() and not Path(DEFAULT).exists():
        rest = re.sub(rf"(^|\s+){DEFAULT}(?=\s|$)", "", text).strip()
        return [WORKLOADS, *(workload_paths(rest) if rest else [])]
    return [Path(word).expanduser() for word in text.split()]


def entries_of(text: str) -> list[workload.Entry]:
    return workload.read(workload_paths(text))


def run(main: Callable[[], int | None]) -> NoReturn:
    # As an exception, a termination unwinds through the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A row's name may hold letters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with quiet_when_unread():
            status = main()
        sys.exit(status)
    except (BuildError, Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted; what had finished is kept", file=sys.stderr)
        sys.exit(130)
