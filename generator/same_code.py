"""make same-code: compares each kernel's machine code with that of another commit."""

from __future__ import annotations

import argparse
import fnmatch
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from generator import BUILD, ROOT, BuildError, commandline, files
from generator.compile import compiler, elf, sass
from generator.compile.toolchain import run_tool
from generator.select import measurements, shipping

# Cubins, by kernel name.
Cubins = Mapping[str, Path]


def cubins_of(commit: str, options: argparse.Namespace) -> Cubins:
    """What that commit's own generator ships for these choices. It shares our environment and cache."""
    revision = run_tool(
        "git", "rev-parse", "--verify", "--end-of-options", f"{commit}^0", folder=ROOT
    ).strip()
    tree = BUILD / "same-code" / revision
    if not tree.exists():
        with files.replacing_folder(tree) as new:
            run_tool("git", "archive", f"--output={new / 'source.tar'}", revision, folder=ROOT)
            run_tool("tar", "-xf", "source.tar", folder=new)
            (new / "build/venv").symlink_to(sys.prefix)
            # The environment counts as made, so that an old list of packages cannot change it.
            run_tool("make", "--assume-old=build/venv/.build", "build/native/.built", folder=new)
    choices = [
        f"--{name}={getattr(options, name)}" for name in ("archs", "workload", "cuda", "gpus", "kernels")
    ]
    output = tree / "build" / hashlib.sha256(repr(choices).encode()).hexdigest()[:12]
    # A user's files may have changed since the last run.
    if not output.exists() or options.workload or options.gpus or options.kernels:
        print(f"generating the kernels of {commit}", flush=True)
        run_tool("make", "--assume-old=build/native/.built", "site", folder=tree)
        # Run as a script, it keeps this folder, where the user's paths start, off its search path.
        (tree / "generate.py").write_text(
            "import runpy\nrunpy.run_module('generator.generate', run_name='__main__')\n"
        )
        command: list[str | Path] = [
            sys.executable,
            tree / "generate.py",
            *choices,
            f"--output={output}",
            "--no-report",
        ]
        env = os.environ | {"PYTHONPATH": str(tree / "build/site")}
        if subprocess.call([*command, f"--cache={compiler.CACHE}"], env=env, stdout=subprocess.DEVNULL):
            raise BuildError(f"the kernels of {commit} cannot be generated")
    return {path.stem: path for path in output.glob("*/*.cubin")}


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

    def is_chosen(name: str) -> bool:
        return any(fnmatch.fnmatch(name, f"*{part}*") for part in options.only.split() or [""])

    tools, archs, entries = commandline.choices_of(options)
    theirs = {name: path for name, path in cubins_of(options.base, options).items() if is_chosen(name)}
    measured = measurements.load([options.measurements]).values()
    shipped = [kernel for arch in archs for kernel in shipping.decide(arch, entries, measured).kernels]
    compiled = compiler.compile_all((kernel for kernel in shipped if is_chosen(kernel.name)), tools)
    ours = {one.kernel.name: one.cubin for one in compiled if is_chosen(one.kernel.name)}
    if not (total := len({*ours, *theirs})):
        raise BuildError(f"no kernel's name holds ONLY={options.only}")
    found = list(differences(ours, theirs))
    print(
        *found, f"{total - len(found)} of {total} kernels have the machine code of {options.base}", sep="\n"
    )
    return 1 if found else 0


if __name__ == "__main__":
    commandline.run(main)
