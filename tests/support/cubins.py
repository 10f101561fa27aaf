"""Real cubins, for the tests' package and for the tests that need some on disk. See sitecustomize.py."""

import shutil
import sys
from pathlib import Path

from generator.compile import compiler, seals
from generator.compile.publish import publish
from generator.compile.render import render
from generator.compile.toolchain import CUBIN, toolchain_for
from tests.support.paths import SITE
from tilewright import files
from tilewright.runtime.library import Library


def compile_kernel(kernel):
    """The path of a cubin that has passed the build's gates. It is the compact one, if that has been made."""
    compiled = compiler.compile_source(kernel, render(kernel), toolchain_for("13"), to_ship=False)
    return compiled.cubin if seals.intact(compiled.cubin) else compiled.folder / CUBIN


def compile_ahead(variants, to_ship=False):
    """On every core. Two workers that went through one list a kernel at a time would only take turns."""
    compiler.compile_all((variant.kernel for variant in variants), toolchain_for("13"), to_ship=to_ship)


def publish_kernels(folder, kernels):
    """A folder as `make generate` leaves it, with only these kernels and their auxiliaries."""
    tools = toolchain_for("13")
    publish(folder, compiler.compile_all(kernels, tools), tools)
    return folder


def install_package(site, kernels):
    """The package as pip leaves it, with only these kernels. Put `site` alone on PYTHONPATH."""
    package = site / "tilewright"
    shutil.copytree(SITE / "tilewright", package, ignore=shutil.ignore_patterns("__pycache__", "cubins"))
    publish_kernels(package / "cubins", kernels)
    return package


if __name__ == "__main__":
    folder, arch_name, name, link = sys.argv[1:]
    library = Library(Path(folder))
    (arch,) = (arch for arch in library.archs if arch.name == arch_name)
    with files.scratch_beside(Path(link)) as scratch:
        (scratch / "new").symlink_to(compile_kernel(library.variants(arch)[name].kernel))
        (scratch / "new").replace(link)
