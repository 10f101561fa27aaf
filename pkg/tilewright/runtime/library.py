"""A folder of cubins with its manifest. A cubin is read and checked when a call first needs it."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tilewright.core.kernel import Kernel, Problem
from tilewright.errors import DriverError, UnsupportedError
from tilewright.hardware import ARCHS, Arch, Gpu, archs_for, best_arch, with_built_in

COMPRESSED = ".xz"
MANIFEST = "manifest.json"
MEASUREMENTS_VARIABLE = "TILEWRIGHT_MEASUREMENTS"
_REPAIR = "reinstall the wheel, or build it again with `make generate && make wheel`"
_OLDEST_DRIVER = {12: 525, 13: 580}


class Timing(NamedTuple):
    """The fastest shipped variant for one problem, as measured on one GPU."""

    variant: str
    microseconds: float


class Build(NamedTuple):
    """What the manifest records of a kernel's cubin. The hashes are SHA-256."""

    source: str  # of the CUDA source with its headers
    machine_code: str  # of all that decides how it runs; measurements are keyed by it
    bytes: int
    sha256: str  # of the file


class Variant:
    """A compiled kernel."""

    def __init__(self, library: Library, arch: Arch, entry: dict[str, Any]) -> None:
        self.library = library
        self.kernel = Kernel.from_json(entry["kernel"], arch)
        self.build = Build(*(entry[field] for field in Build._fields))

    def __repr__(self) -> str:
        return self.kernel.name

    @property
    def path(self) -> Path:
        """A wheel has the cubin compressed, and a build's folder has it as it is."""
        plain = self.library.folder / cubin_path(self.kernel)
        compressed = plain.with_name(plain.name + COMPRESSED)
        return compressed if compressed.exists() else plain

    def read(self) -> bytes:
        """The driver takes no length with a cubin, and would read past the end of a truncated one."""
        import hashlib  # it loads OpenSSL, which `import tilewright` need not wait for

        try:
            image = self.path.read_bytes()
        except OSError as error:
            raise DriverError(f"{self.path} cannot be read ({error.strerror}): {_REPAIR}") from None
        if self.path.suffix == COMPRESSED:
            image = _decompressed(image, self.path)
        if len(image) != self.build.bytes:
            raise DriverError(f"{self.path} has {len(image)} bytes instead of {self.build.bytes}: {_REPAIR}")
        if hashlib.sha256(image).hexdigest() != self.build.sha256:
            raise DriverError(f"{self.path} does not match its hash: {_REPAIR}")
        return image


def _decompressed(data: bytes, path: Path) -> bytes:
    try:
        import lzma
    except ImportError:
        raise DriverError(
            "this Python was built without lzma, which reads the kernels: use another"
        ) from None
    try:
        return lzma.decompress(data)
    except lzma.LZMAError as error:
        raise DriverError(f"{path} is damaged ({error}): {_REPAIR}") from None


class Target(Protocol):
    """A GPU in this machine."""

    cuda_version: int  # the newest that its driver supports: 13000 for 13.0

    @property
    def gpu(self) -> Gpu: ...


def cubin_path(kernel: Kernel[Any]) -> str:
    return f"{kernel.arch}/{kernel.name}.cubin"


class Library:
    def __init__(self, folder: Path, measurements: Path | None = None) -> None:
        import json

        self.folder = folder
        self.measurements = measurements  # the user's own, which come before the manifest's
        try:
            manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            self.toolchain: str = manifest["toolchain"]
            self.cuda_major: int = manifest["cuda_major"]
            self._entries: dict[str, list[dict[str, Any]]] = manifest["variants"]
            self._timings: dict[str, dict[str, tuple[str, float]]] = manifest["timings"]
            described = (Gpu(**gpu | {"capability": tuple(gpu["capability"])}) for gpu in manifest["gpus"])
            self.gpus = with_built_in(described)
            known = archs_for(self.gpus.values())
            self.archs = [known[name] for name in sorted(self._entries, key=list(known).index)]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DriverError(f"{folder / MANIFEST} is missing or damaged ({error}): {_REPAIR}") from None
        self._variants: dict[Arch, dict[str, Variant]] = {}

    def variants(self, arch: Arch) -> dict[str, Variant]:
        if arch not in self._variants:
            try:
                found = [Variant(self, arch, entry) for entry in self._entries[arch.name]]
                named = {variant.kernel.name: variant for variant in found}
            except (KeyError, TypeError, ValueError, AttributeError, ImportError) as error:
                raise DriverError(
                    f"{self.folder / MANIFEST} is damaged, or describes another version's kernels "
                    f"({error!r}): {_REPAIR}"
                ) from error
            self._variants.setdefault(arch, named)
        return self._variants[arch]

    def timed_problems(self, gpu: Gpu) -> Collection[str]:
        return self._timings.get(gpu.identity, {})

    def timing(self, gpu: Gpu, problem: Problem) -> Timing | None:
        measured = self._timings.get(gpu.identity)
        found = measured.get(problem.key) if measured else None
        return None if found is None else Timing(*found)

    def arch_for(self, gpu: Gpu) -> Arch:
        """The newest shipped architecture that runs on this GPU."""
        if fitting := best_arch(self.archs, gpu.capability):
            return fitting
        if known := best_arch(ARCHS.values(), gpu.capability):
            remedy = f"build one with `make generate ARCHS={known} && make wheel`"
        elif gpu.capability < (8, 0):
            remedy = "use a GPU of compute capability 8.0 or newer"
        else:
            remedy = "build one on this machine with `make generate GPUS=device && make wheel`"
        raise UnsupportedError(
            f"{gpu.product} has compute capability {gpu.capability[0]}.{gpu.capability[1]} and this wheel "
            f"holds kernels for {', '.join(self._entries)}: {remedy}"
        )

    def variants_on(self, device: Target) -> dict[str, Variant]:
        arch = self.arch_for(device.gpu)
        major, minor = divmod(device.cuda_version // 10, 100)
        if major < self.cuda_major:
            raise DriverError(
                f"the NVIDIA driver supports CUDA {major}.{minor} and this wheel "
                f"needs {self.cuda_major}.0: upgrade to driver {_OLDEST_DRIVER[self.cuda_major]} or newer, "
                "or build one with `make generate CUDA=12 && make wheel`"
            )
        return self.variants(arch)


@functools.cache
def shipped() -> Library:
    named = os.environ.get(MEASUREMENTS_VARIABLE)
    return Library(Path(__file__).parent.parent / "cubins", Path(named).absolute() if named else None)
