"""The two routes from CUDA source to a cubin, from Python packages or from a toolkit that is installed."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from abc import ABC, abstractmethod
from pathlib import Path

from generator import BuildError
from tilewright.hardware import Arch

_NVDISASM = "cu13/bin/nvdisasm"
# In pip's isolated build they are on the path, but not in this Python's own site-packages.
PACKAGES = next(
    (Path(entry, "nvidia") for entry in sys.path if Path(entry, "nvidia", _NVDISASM).exists()),
    Path(sysconfig.get_path("purelib"), "nvidia"),
)

SOURCE, PTX, CUBIN = "kernel.cu", "kernel.ptx", "kernel.cubin"
LANGUAGE = "--std=c++17"
# -lineinfo keeps the PTX inside the cubin and changes no instruction. nvcc's own would record paths.
PTXAS_FLAGS = ("-v", "-lineinfo", "-O3")


def installed_tool(name: str) -> Path | None:
    """A program of this machine's own CUDA toolkit: in CUDA_HOME, on PATH, or in the usual place."""
    home = [f"{os.environ['CUDA_HOME']}/bin"] if os.environ.get("CUDA_HOME") else []
    found = shutil.which(name, path=os.pathsep.join([*home, *os.get_exec_path(), "/usr/local/cuda/bin"]))
    return Path(found).resolve() if found else None


def _require_installed(name: str) -> Path:
    if tool := installed_tool(name):
        return tool
    raise BuildError(f"there is no {name} on PATH or in /usr/local/cuda: set CUDA_HOME to a CUDA toolkit")


@functools.cache
def nvdisasm() -> Path:
    packaged = PACKAGES / _NVDISASM
    return packaged if packaged.exists() else _require_installed("nvdisasm")


def installed_toolchain() -> Toolchain:
    return Nvcc(_require_installed("nvcc").parents[1])


def run_tool(*command: str | Path, folder: Path | None = None) -> str:
    """All that it printed."""
    try:
        done = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    except OSError as error:
        raise BuildError(
            f"{command[0]} cannot be run ({error.strerror}): `make clean` reinstalls it"
        ) from None
    if done.returncode:
        raise BuildError(f"{Path(command[0]).name} failed:\n{done.stdout.strip()}")
    return done.stdout


def _version_of(tool: Path) -> str:
    found = re.search(r"V(\d+\.\d+\.\d+)", run_tool(tool, "--version"))
    if not found:
        raise BuildError(f"{tool} does not say which version it is")
    return found[1]


class Toolchain(ABC):
    """Its steps work in one folder, on fixed file names, so no output depends on where the project is."""

    flags: tuple[str, ...]  # of the front end

    def __init__(self, ptxas: Path, front_end: str) -> None:
        self._ptxas = ptxas
        version = _version_of(ptxas)
        self.cuda_major = int(version.partition(".")[0])
        self.name = f"{front_end}, ptxas {version}"

    @property
    def fingerprint(self) -> str:
        """All that a cubin depends on, but for its source and architecture."""
        return " ".join((self.name, *self.flags, *PTXAS_FLAGS))

    @functools.cached_property
    def targets(self) -> list[str]:
        listed = re.findall(r"'(sm_\d+[af]?)'", run_tool(self._ptxas, "--help"))
        return list(dict.fromkeys(listed))

    @abstractmethod
    def to_ptx(self, folder: Path, arch: Arch) -> None: ...

    def assemble(self, folder: Path, arch: Arch) -> str:
        return run_tool(self._ptxas, *PTXAS_FLAGS, f"-arch={arch}", PTX, "-o", CUBIN, folder=folder)


class Nvcc(Toolchain):
    flags = (LANGUAGE, "--Werror=all-warnings")

    def __init__(self, home: Path) -> None:
        self._nvcc = home / "bin/nvcc"
        super().__init__(home / "bin/ptxas", f"nvcc {_version_of(self._nvcc)}")

    def to_ptx(self, folder: Path, arch: Arch) -> None:
        run_tool(self._nvcc, "--ptx", *self.flags, f"-arch={arch}", "-I.", SOURCE, "-o", PTX, folder=folder)


class Nvrtc(Toolchain):
    """CUDA 12's packages hold no nvcc."""

    # Without the second, it takes a generic lambda in a template for a host function.
    flags = (LANGUAGE, "-default-device")

    def __init__(self) -> None:
        version = importlib.metadata.version("nvidia-cuda-nvrtc-cu12")
        super().__init__(PACKAGES / "cuda_nvcc/bin/ptxas", f"NVRTC {version}")
        # The bindings take one that is loaded. They would search site-packages, and then the system.
        ctypes.CDLL(str(PACKAGES / "cuda_nvrtc/lib/libnvrtc.so.12"))

    def to_ptx(self, folder: Path, arch: Arch) -> None:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram((folder / SOURCE).read_bytes(), SOURCE.encode(), 0, [], [])

        def fetch(what: str) -> str:
            text = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
            getattr(nvrtc, f"nvrtcGet{what}")(program, text)
            return text.rstrip(b"\0").decode()

        try:
            flags = [*self.flags, f"--gpu-architecture={arch.name.replace('sm', 'compute')}", f"-I{folder}"]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
            if (log := fetch("ProgramLog").strip()) or status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise BuildError(f"NVRTC failed:\n{log or status}")
            (folder / PTX).write_text(fetch("PTX"))
        finally:
            nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def toolchain_for(cuda: str) -> Toolchain:
    if cuda == "13":
        return Nvcc(PACKAGES / "cu13")
    if cuda == "12":
        return Nvrtc()
    if Path(cuda, "bin/nvcc").is_file():
        return Nvcc(Path(cuda).resolve())
    raise BuildError(f"CUDA={cuda} must be 13, 12, or a toolkit's folder that holds bin/nvcc")
