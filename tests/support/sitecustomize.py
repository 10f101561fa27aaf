"""Compiles a kernel of the tests' package when its cubin is first read, so tests compile only what they run.

`make test-setup` links this file into the package's folder. Python imports it as it starts, so it reaches
every process that has that folder on PYTHONPATH, the peers' included. It needs only the standard library.
"""

import importlib.machinery
import sys

LIBRARY = "tilewright.runtime.library"
SOURCES = ("generator", "pkg", "requirements", "templates")


def link_of(place, root):
    """A link to the cubin, which one process leaves for the next: starting the generator takes a second.

    The name changes with every file that the cubin could depend on.
    """
    import hashlib

    sources = (path for top in SOURCES for path in sorted((root / top).rglob("*.*")))
    dated = [*(path for path in sources if "__pycache__" not in path.parts), place[0] / "manifest.json"]
    state = repr([place, *((path, path.stat().st_mtime_ns) for path in dated)])
    return root / "build/cache/links" / hashlib.sha256(state.encode()).hexdigest()


def cubin_of(variant):
    """Rendered from the templates as they are now, so it is never stale, and compiled through the cache."""
    import os
    import subprocess
    from pathlib import Path

    root = Path(__file__).resolve().parents[2]
    venv = root / "build/venv"
    may_import = "pytest" in sys.modules or "tests.support.cubins" in sys.modules
    if may_import and Path(sys.prefix).resolve() == venv.resolve():
        from tests.support.cubins import compile_kernel

        return compile_kernel(variant.kernel).read_bytes()
    # A peer's environment lacks the generator's packages, and a test's child may be watching its own imports.
    place = (variant.library.folder, variant.kernel.arch.name, variant.kernel.name)
    link = link_of(place, root)
    if not link.exists():
        env = os.environ | {"PYTHONPATH": f"{root / 'build/test/site'}{os.pathsep}{root}"}
        subprocess.run([venv / "bin/python", "-m", "tests.support.cubins", *place, link], env=env, check=True)
    return link.read_bytes()


class CompileOnRead:
    """An import hook that wraps `Variant.read`. A cubin that has a hash in its manifest is read as ever."""

    def find_spec(self, name, path, target=None):
        if name != LIBRARY:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            read = module.Variant.read
            module.Variant.read = lambda variant: read(variant) if variant.build.sha256 else cubin_of(variant)

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, CompileOnRead())
