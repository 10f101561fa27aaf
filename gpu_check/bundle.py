"""make gpu-bundle: one file that checks and measures a GPU on a machine with no network and no compiler."""

from __future__ import annotations

import argparse
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from generator import BUILD, ROOT, WORKLOADS, BuildError, commandline
from generator.compile import toolchain
from generator.package import DIST
from generator.tune import shortlist
from gpu_check import unpack
from tilewright import files
from tilewright.measure import workload
from tilewright.runtime.library import Library

BUNDLE = BUILD / "gpu-check.zip"
MOST_BYTES = 60_000_000
HERE = Path(__file__).parent
SOURCES = ("benchmarks", "emulator", "generator", "gpu_check", "pkg", "templates", "tests")
CUTLASS_KERNELS = ("cutlass_matmul", "cutlass_matmul_sm100", "cute_matmul_sm100")
SINGLE_FILES = (
    "pyproject.toml",
    *(f"build/peers/{stem}.{kind}" for stem in CUTLASS_KERNELS for kind in ("cubin", "so")),
)


def _files_under(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)


def _probes(library: Library) -> Iterator[tuple[str, bytes]]:
    tools = toolchain.toolchain_for(str(library.cuda_major))
    for arch in (arch for arch in library.archs if arch.capability >= (9, 0)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            shutil.copy(HERE / "tma_store_probe.cu", folder / toolchain.SOURCE)
            tools.to_ptx(folder, arch)
            tools.assemble(folder, arch)
            yield f"build/probes/{arch}.cubin", (folder / toolchain.CUBIN).read_bytes()


def build_bundle(target: Path, wheel: Path, candidates: Path, rows: list[Path]) -> None:
    contents = {name: ROOT / name for name in SINGLE_FILES}
    contents["__main__.py"] = HERE / "unpack.py"
    for path in (path for name in SOURCES for path in _files_under(ROOT / name)):
        if path.parent != WORKLOADS:
            contents[str(path.relative_to(ROOT))] = path
    # The chosen workload takes the default's place.
    for index, path in enumerate(rows):
        contents[f"{WORKLOADS.relative_to(ROOT)}/{index:03}-{path.stem}.csv"] = path
    for path in _files_under(candidates):
        contents[str(shortlist.DEFAULT.relative_to(ROOT) / path.relative_to(candidates))] = path
    for path in (wheel, *(BUILD / "wheels").glob("*.whl")):
        contents[f"{unpack.WHEELS}/{path.name}"] = path

    with files.scratch_beside(target) as scratch:
        with zipfile.ZipFile(scratch / "new", "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
            for name, path in contents.items():
                bundle.write(path, name)
            for name, cubin in _probes(Library(candidates)):
                bundle.writestr(name, cubin)
        if (nbytes := (scratch / "new").stat().st_size) > MOST_BYTES:
            raise BuildError(f"the bundle would take {nbytes / 1e6:.0f} MB: name the GPU's ARCHS only")
        (scratch / "new").replace(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workload", default="", help="CSV files, or folders of them")
    rows = workload.files_in(commandline.workload_paths(parser.parse_args().workload))
    (wheel,) = DIST.glob("tilewright-*.whl")
    build_bundle(BUNDLE, wheel, shortlist.DEFAULT, rows)
    print(f"{BUNDLE} ({BUNDLE.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    commandline.run(main)
