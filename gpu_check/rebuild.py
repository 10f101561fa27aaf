"""Compiles and gates the variants of a name with this machine's nvcc, and picks rows that suit them.

It runs on the source whose templates and descriptions are to be used: a checkout's, or the bundle's.
"""

from __future__ import annotations

import argparse
import difflib
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from generator import WORKLOADS, BuildError, commandline
from generator.compile import compiler, sass, toolchain
from generator.compile.compiled import Compiled
from generator.compile.publish import publish
from tilewright import registry
from tilewright.core.kernel import Kernel
from tilewright.hardware import Gpu
from tilewright.measure import workload
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.library import Library

FINDINGS = "rebuilt.json"
MOST_VARIANTS, MOST_LISTED, ROWS_EACH = 4, 40, 4


def names_matching(text: str, names: Collection[str]) -> list[str]:
    if text in names:
        return [text]
    matching = sorted(name for name in names if text in name)
    if not matching:
        nearest = difflib.get_close_matches(text, names, n=5, cutoff=0)
        raise BuildError("\n  ".join([f"no variant has {text!r} in its name; the nearest are", *nearest]))
    if len(matching) > MOST_VARIANTS:
        problem = (
            f"{len(matching)} variants have {text!r} in their names; name {MOST_VARIANTS} at most, such as"
        )
        raise BuildError("\n  ".join([problem, *matching[:MOST_LISTED]]))
    return matching


def rows_suiting(
    kernel: Kernel[Any], space: Sequence[Kernel[Any]], entries: Sequence[workload.Entry], gpu: Gpu
) -> list[str]:
    """Those on which the model puts it nearest to the best of the space."""
    rivals = [one for one in space if one.op == kernel.op]
    lags = {}
    for entry in (entry for entry in entries if len(entry.problems) == 1):
        (problem,) = entry.problems
        if problem.op == kernel.op and not kernel.refusal(problem, gpu):
            best = min(one.cost(problem, gpu).seconds for one in rivals if not one.refusal(problem, gpu))
            lags[f"{entry.op} {entry.row}"] = (kernel.cost(problem, gpu).seconds / best, -problem.flops)
    return sorted(lags, key=lags.__getitem__)[:ROWS_EACH]


def counts_of(compiled: Compiled) -> str:
    loop = sass.main_loop(compiled.code)
    in_loop = f", main loop of {loop} other instructions" if loop else ""
    return f"{compiled.kernel.name}: {compiled.registers} registers{in_loop}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--bundled", type=Path, required=True, help="the bundle's cubins, for their GPUs")
    parser.add_argument("--output", type=Path, required=True, help="the folder to replace")
    parser.add_argument("--cache", type=Path, required=True)
    options = parser.parse_args()
    gpu = get_device(0).gpu
    arch = Library(options.bundled).arch_for(gpu)
    space = [one for op in registry.spaces().values() for group in op.valid_groups(arch) for one in group]
    # An auxiliary kernel runs only for another, which is checked and timed in its place.
    owners = {one.name: kernel for kernel in reversed(space) for one in kernel.auxiliaries}
    owners |= {kernel.name: kernel for kernel in space}
    names = [name for text in options.names for name in names_matching(text, owners)]
    kernels = list(dict.fromkeys(owners[name] for name in names))

    tools = toolchain.installed_toolchain()
    compiled = compiler.compile_all(kernels, tools, options.cache)
    publish(options.output, compiled, tools)
    entries = workload.read([WORKLOADS])
    findings = {
        "toolchain": tools.name,
        "variants": [kernel.name for kernel in kernels],
        "rows": list(dict.fromkeys(row for one in kernels for row in rows_suiting(one, space, entries, gpu))),
        "machine_codes": {one.kernel.name: one.machine_code for one in compiled},
        "counts": list(map(counts_of, compiled)),
    }
    (options.output / FINDINGS).write_text(json.dumps(findings), encoding="utf-8")


if __name__ == "__main__":
    commandline.run(main)
