"""Compiles kernels on every core, into a cache addressed by content."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from generator import BUILD, BuildError
from generator.compile import compaction, elf, gates, sass, seals
from generator.compile.compiled import LOG, SASS, Compiled, version_of
from generator.compile.render import TEMPLATES, Source, render
from generator.compile.toolchain import CUBIN, PTX, SOURCE, Toolchain
from tilewright import files
from tilewright.core.kernel import Kernel

CACHE = BUILD / "cache/kernels"
VERDICT = "passed-gates"
BY_PTX = "by-ptx"
# With their seals.
_FROM_PTX = (f"{LOG}*", f"{SASS}*", "*.cubin*", f"{VERDICT}-*")
T = TypeVar("T")


def compile_source(
    kernel: Kernel[Any], source: Source, tools: Toolchain, cache: Path = CACHE, to_ship: bool = True
) -> Compiled:
    """A kernel that is not to ship gets only its first cubin, which saves a quarter of the time."""
    key = hashlib.sha256(f"{source.digest} {kernel.arch} {tools.fingerprint}".encode())
    compiled = Compiled(kernel, cache / f"{kernel.name}-{key.hexdigest()[:20]}", source.digest)

    def lacks_compact() -> bool:
        return to_ship and not seals.intact(compiled.cubin)

    try:
        if not (_verdict(compiled).exists() and _is_built(compiled.folder)) or lacks_compact():
            with files.taking_turns(compiled.folder):
                if compiled.folder.exists() and not _is_built(compiled.folder):
                    shutil.rmtree(compiled.folder)
                if not compiled.folder.exists():
                    _build(compiled, source, tools)
                if lacks_compact():
                    _compact(compiled, tools)
                _pass_gates(compiled)
    except BuildError as error:
        raise BuildError(f"{kernel.name}: {error}") from None
    return compiled


def _is_built(folder: Path) -> bool:
    return seals.intact(folder / PTX, folder / LOG, folder / CUBIN)


def _build(compiled: Compiled, source: Source, tools: Toolchain) -> None:
    with files.scratch_beside(compiled.folder) as scratch:
        folder = scratch / "new"
        for path, text in {SOURCE: source.text, **source.headers}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
        tools.to_ptx(folder, compiled.kernel.arch)
        twin = _twin_link(compiled, (folder / PTX).read_text(), tools)
        if _is_built(twin):
            for product in (path for pattern in _FROM_PTX for path in twin.glob(pattern)):
                shutil.copyfile(product, folder / product.name)
        else:
            (folder / LOG).write_text(tools.assemble(folder, compiled.kernel.arch))
            seals.seal(folder / LOG, folder / CUBIN)
        seals.seal(folder / PTX)
        try:
            folder.rename(compiled.folder)
        except OSError:
            # Another build may have got there first, with the same bytes.
            if not compiled.folder.exists():
                raise
    twin.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        twin.symlink_to(Path("..", compiled.folder.name))


def _twin_link(compiled: Compiled, ptx: str, tools: Toolchain) -> Path:
    """To the first folder with this PTX. Most edits of a header leave most kernels' PTX as it was."""
    key = hashlib.sha256(f"{ptx} {compiled.kernel.arch} {tools.fingerprint}".encode())
    return compiled.folder.parent / BY_PTX / key.hexdigest()[:32]


def _compact(compiled: Compiled, tools: Toolchain) -> None:
    """Assembles the PTX again in a form that zips better, and keeps that only if nothing else has changed."""
    image = (compiled.folder / CUBIN).read_bytes()
    with files.scratch_beside(compiled.folder) as scratch:
        (scratch / PTX).write_text(compaction.compact(compiled.ptx))
        tools.assemble(scratch, compiled.kernel.arch)
        if elf.without_debug_sections((scratch / CUBIN).read_bytes()) != elf.without_debug_sections(image):
            (scratch / CUBIN).write_bytes(image)
        (scratch / CUBIN).replace(compiled.cubin)
    seals.seal(compiled.cubin)


def _verdict(compiled: Compiled) -> Path:
    """Exists once the kernel has passed the gates as they are now."""
    return compiled.folder / f"{VERDICT}-{version_of(gates, sass)}"


def _pass_gates(compiled: Compiled) -> None:
    if not _verdict(compiled).exists():
        if failures := list(gates.failures(compiled)):
            raise BuildError(f"fails its gates (see {compiled.folder}):\n  " + "\n  ".join(failures))
        _verdict(compiled).touch()


def compile_all(
    kernels: Iterable[Kernel[Any]],
    tools: Toolchain,
    cache: Path = CACHE,
    templates: Path = TEMPLATES,
    to_ship: bool = True,
) -> list[Compiled]:
    """With their auxiliaries, in name order. What finished before a failure stays in the cache."""
    needed = {one for kernel in kernels for one in (kernel, *kernel.auxiliaries)}
    ordered = sorted(needed, key=lambda kernel: kernel.name)
    work = (
        functools.partial(compile_source, kernel, render(kernel, templates), tools, cache, to_ship)
        for kernel in ordered
    )
    return _on_every_core("compiling", work)


def machine_codes(
    kernels: Collection[Kernel[Any]], tools: Toolchain, cache: Path = CACHE, templates: Path = TEMPLATES
) -> dict[Kernel[Any], str]:
    """Of those that build. One that does not stops nothing, unless it is chosen to ship."""

    def machine_code(kernel: Kernel[Any]) -> str | None:
        try:
            return compile_source(kernel, render(kernel, templates), tools, cache).machine_code
        except BuildError:
            return None

    codes = _on_every_core("matching measurements", (functools.partial(machine_code, one) for one in kernels))
    return {kernel: code for kernel, code in zip(kernels, codes, strict=True) if code}


def main_loops(compiled: Sequence[Compiled]) -> dict[Kernel[Any], sass.MainLoop | None]:
    def main_loop(one: Compiled) -> sass.MainLoop | None:
        return sass.main_loop(one.code)

    loops = _on_every_core("disassembling", (functools.partial(main_loop, one) for one in compiled))
    return {one.kernel: loop for one, loop in zip(compiled, loops, strict=True)}


def _on_every_core(doing: str, work: Iterable[Callable[[], T]]) -> list[T]:
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        jobs = [pool.submit(one) for one in work]
        # In a log, a bar that redraws itself is only noise.
        interval = 0.1 if os.isatty(2) else 30
        pace: dict[str, Any] = {"delay": interval, "mininterval": interval, "maxinterval": 60}
        for job in tqdm(as_completed(jobs), doing, len(jobs), leave=False, unit="kernel", **pace):
            job.result()
        return [job.result() for job in jobs]
    finally:
        pool.shutdown(cancel_futures=True)
