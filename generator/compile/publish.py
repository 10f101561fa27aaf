"""Writes compiled kernels as the folder that the loader reads."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from generator.compile.compiled import Compiled
from generator.compile.toolchain import Toolchain
from generator.inputs import own_kernels
from tilewright import files
from tilewright.core.kernel import Kernel
from tilewright.runtime.library import MANIFEST, Build, Timing, cubin_path

# By GPU identity, then by problem key.
Timings = Mapping[str, Mapping[str, Timing]]


def publish(
    target: Path, kernels: Iterable[Compiled], tools: Toolchain, timings: Timings | None = None
) -> None:
    builds = {}
    with files.replacing_folder(target) as folder:
        for compiled in kernels:
            image = compiled.cubin.read_bytes()
            path = folder / cubin_path(compiled.kernel)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(image)
            builds[compiled.kernel] = Build(
                compiled.source_digest, compiled.machine_code, len(image), hashlib.sha256(image).hexdigest()
            )
        own_kernels.copy_beside(folder)
        write_manifest(folder, builds, tools, timings or {})


def write_manifest(
    folder: Path, builds: Mapping[Kernel[Any], Build], tools: Toolchain, timings: Timings
) -> None:
    variants: dict[str, list[dict[str, Any]]] = {}
    for kernel, build in builds.items():
        variants.setdefault(kernel.arch.name, []).append({"kernel": kernel.to_json(), **build._asdict()})
    gpus = dict.fromkeys(gpu for kernel in builds for gpu in kernel.arch.gpus)
    manifest = {
        "gpus": [dataclasses.asdict(gpu) for gpu in gpus],
        "toolchain": tools.name,
        "cuda_major": tools.cuda_major,
        "variants": variants,
        "timings": timings,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, sort_keys=True) + "\n", encoding="utf-8")
