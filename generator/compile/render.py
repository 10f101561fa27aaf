"""From a kernel's description to its CUDA source."""

from __future__ import annotations

import functools
import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from generator import ROOT, BuildError
from tilewright import contrib
from tilewright.core.kernel import Kernel

TEMPLATES = ROOT / "templates"
_ALIASES = '#include "include/aliases.cuh"\n'
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


class Source(NamedTuple):
    text: str
    headers: dict[str, str]  # all that it includes, by path

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.text, sorted(self.headers.items()))).encode()).hexdigest()


@functools.cache
def _environment(folders: tuple[str, ...]) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _header(path: str, folders: tuple[str, ...]) -> str:
    files = [Path(folder, path) for folder in folders]
    return next(filter(Path.exists, files), files[0]).read_text(encoding="utf-8")


def render(kernel: Kernel[Any], templates: Path = TEMPLATES) -> Source:
    if violations := list(kernel.violations()):
        raise BuildError(f"{kernel.name} cannot be built: {'; '.join(violations)}")
    folders = (str(templates), *contrib.__path__)
    try:
        text = _environment(folders).get_template(kernel.template).render(kernel=kernel)
        if type(kernel).__module__.startswith(contrib.__name__):
            text = _ALIASES + text
        headers: dict[str, str] = {}
        pending = _INCLUDE.findall(text)
        while pending:
            if (path := pending.pop()) not in headers:
                headers[path] = _header(path, folders)
                pending += _INCLUDE.findall(headers[path])
    except (jinja2.TemplateError, OSError) as error:
        raise BuildError(f"{kernel.template} does not render for {kernel.name}: {error}") from None
    return Source(text, headers)
