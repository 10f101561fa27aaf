"""make same-code: compares each kernel's machine code with that of another commit."""

from __future__ import annotations

import argparse
import fnmatch
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from generator import BUILD, ROOT, BuildError, commandline
from generator.compile import compiler, elf, sass
from generator.compile.toolchain import run_tool
from generator.select import shipping
from generator.select.evidence import Today
from tilewright import files
from tilewright.runtime import measurements

# Cubins, by kernel name.
Cubins = Mapping[str, Path]


# Runs an old commit's `make generate`, which knows no ONLY=, on the kernels whose names match a pattern.
_GENERATE_SOME = """
import re, sys
from generator import commandline, generate
pattern, compile_all = sys.argv.pop(1), generate.compiler.compile_all
generate.compiler.compile_all = lambda kernels, *rest: compile_all(
    [kernel for kernel in kernels if re.match(pattern, kernel.name)], *rest
)
commandline.run(generate.main)
"""


def checkout_of(commit: str) -> Path:
    """With its package built, in our environment."""
    revision = run_tool("git", "rev-parse", "--verify", "--end-of-options", f"{commit}^0", folder=ROOT)
    tree = BUILD / "same-code" / revision.strip()
    if not tree.exists():
        with files.replacing_folder(tree) as new:
            run_tool("git", "archive", f"--output={new / 'source.tar'}", tree.name, folder=ROOT)
            run_tool("tar", "-xf", "source.tar", folder=new)
            (new / "build/venv").symlink_to(sys.prefix)
    # The environment counts as made, so that an old list of packages cannot change it.
    run_tool("make", "--assume-old=build/venv/.build", "site", folder=tree)
    return tree


def cubins_of(commit: str, pattern: str, options: argparse.Namespace, output: Path) -> Cubins:
    """What that commit's own generator ships for these choices. It shares our cache."""
    print(f"generating the kernels of {commit}", flush=True)
    tree = checkout_of(commit)
    # As a script in its tree, it imports that generator, and the user's paths still start from here.
    files.write_file(tree / "generate_some.py", _GENERATE_SOME)
    choices = [
        f"--{name}={getattr(options, name)}" for name in ("archs", "workload", "cuda", "gpus", "kernels")
    ]
    places = [f"--output={output}", f"--cache={compiler.CACHE}", "--no-report"]
    if subprocess.call(
        [sys.executable, tree / "generate_some.py", pattern, *choices, *places],
        env=os.environ | {"PYTHONPATH": str(tree / "build/site")},
        stdout=subprocess.DEVNULL,
    ):
        raise BuildError(f"the kernels of {commit} cannot be generated")
    return {path.stem: path for path in output.glob("*/*.cubin") if re.match(pattern, path.stem)}


def differences(ours: Cubins, theirs: Cubins) -> Iterator[str]:
    for name in sorted({*ours, *theirs}):
        if name not in theirs:
            yield f"{name} is new"
        elif name not in ours:
            yield f"{name} no longer ships"
        elif elf.machine_code(ours[name].read_bytes()) != elf.machine_code(theirs[name].read_bytes()):
            yield f"{name} has changed: {_describe(theirs[name])} became {_describe(ours[name])}"


def _describe(cubin: Path) -> str:
    code = sass.parse(sass.disassemble(cubin))
    loop = sass.main_loop(code)
    return f"{len(code)} instructions" + (f" (main loop {loop})" if loop else "")


def main() -> int:
    parser = commandline.parser_for(__doc__)
    parser.add_argument("--base", default="HEAD", help="the commit to compare with")
    parser.add_argument("--only", default="", help="parts of kernel names, in which * stands for anything")
    options = parser.parse_args()
    pattern = "|".join(fnmatch.translate(f"*{part}*") for part in options.only.split() or [""])
    tools, archs, entries = commandline.choices_of(options)
    measured = measurements.load([options.measurements]).values()
    shipments = (shipping.decide(arch, entries, measured, today=Today(tools)) for arch in archs)
    shipped = [kernel for shipment in shipments for kernel in shipment.kernels]
    with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
        theirs = cubins_of(options.base, pattern, options, Path(scratch, "cubins"))
        compiled = compiler.compile_all(
            (kernel for kernel in shipped if re.match(pattern, kernel.name)), tools
        )
        ours = {one.kernel.name: one.cubin for one in compiled if re.match(pattern, one.kernel.name)}
        found = list(differences(ours, theirs))
    if not (total := len({*ours, *theirs})):
        raise BuildError(f"no kernel's name holds ONLY={options.only}")
    print(
        *found, f"{total - len(found)} of {total} kernels have the machine code of {options.base}", sep="\n"
    )
    return 1 if found else 0


if __name__ == "__main__":
    commandline.run(main)
