"""Writes the named rows of a workload as C functions, with their kernels inside. It needs no GPU."""

from __future__ import annotations

import argparse
import dataclasses
import sys
import warnings
from pathlib import Path

from tilewright import files
from tilewright.errors import Error, PerformanceWarning, ShapeError
from tilewright.hardware import GPUS, Gpu, gpu_named
from tilewright.runtime import library
from tilewright.runtime.availability import is_available
from tilewright.runtime.cuda.device import get_device

MOST_FUNCTIONS = 1000
MOST_SMS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", type=Path, metavar="WORKLOAD", help="a CSV file, or a folder of them")
    parser.add_argument("--gpu", help=f"{', '.join(GPUS)} or one from GPUS=; by default this machine's first")
    parser.add_argument("--sms", type=int, help="for a model of that GPU with another number of SMs")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--name", help="files and functions begin with tw_NAME; by default the workload's")


def run(options: argparse.Namespace) -> int:
    from tilewright.cli import _c_source
    from tilewright.cli._functions import functions_of, identifier
    from tilewright.measure import workload
    from tilewright.runtime.archive import Archive

    name = options.workload.resolve().stem if options.name is None else options.name
    prefix = f"tw_{identifier(name) or 'export'}"
    archive = Archive(_gpu_of(options))
    entries = workload.read([options.workload], exact=True)
    if not (named := [entry for entry in entries if entry.name]):
        raise ShapeError(f"{options.workload} has no row with a name; each function takes its row's `name`")
    if len(named) > MOST_FUNCTIONS:
        raise ShapeError(f"{options.workload} has {len(named)} named rows; the limit is {MOST_FUNCTIONS}")
    if unnamed := [entry for entry in entries if not entry.name]:
        _warn(unnamed[0].place, f"{len(unnamed)} row(s) have no name, and are left out")

    functions, workspace_bytes = functions_of(named, prefix, _warn), 0
    for function in functions:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", PerformanceWarning)
                needed = archive.add(function.name, function.call, function.most_tokens, function.sources)
        except Error as error:
            raise Error(f"{function.entry.place}: {error}") from None
        for warning in caught:
            _warn(function.entry.place, str(warning.message))
        workspace_bytes = max(workspace_bytes, needed)
        print(f"{function.name}({', '.join(one.name for one in function.parameters)})", end="")
        print(f": up to {function.most_tokens} tokens, {needed} bytes of workspace")

    data, header, source = archive.finish(), *(options.output / f"{prefix}.{kind}" for kind in "hc")
    files.write_file(source, _c_source.source(prefix, functions, data))
    files.write_file(header, _c_source.header(prefix, functions, archive.gpu, workspace_bytes))
    print(
        f"wrote {header} and {source}: {len(functions)} function(s) and {len(archive.kernels)} kernel(s) "
        f"in {len(data) / 1e6:.2f} MB, for {archive.gpu.identity}"
    )
    return 0


def _gpu_of(options: argparse.Namespace) -> Gpu:
    known = library.shipped().gpus
    if not options.gpu and not is_available():
        raise ShapeError(f"no GPU here runs this wheel, so --gpu must name one of {', '.join(known)}")
    gpu = gpu_named(options.gpu, known) if options.gpu else get_device(0).gpu
    if options.sms is None:
        return gpu
    if not 2 <= options.sms <= MOST_SMS:
        raise ShapeError(f"--sms is {options.sms}; it must be from 2 to {MOST_SMS}")
    return dataclasses.replace(gpu, sms=options.sms, occupancy=None)


def _warn(place: str, message: str) -> None:
    print(f"warning: {place}: {message}", file=sys.stderr)
