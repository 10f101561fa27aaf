"""make gpu-bundle: one file that checks and measures a GPU on a machine with no network."""

from __future__ import annotations

import argparse
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from generator import BUILD, ROOT, BuildError, commandline
from generator.compile import toolchain
from generator.package import DIST
from generator.tune import shortlist
from gpu_check import CHOSEN_ROWS, sources, unpack
from tilewright import files
from tilewright.measure import workload
from tilewright.runtime.library import Library

BUNDLE = BUILD / "gpu-check.zip"
DOWNLOADED = BUILD / "wheels"
MOST_BYTES = 60_000_000
HERE = Path(__file__).parent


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


def build_bundle(
    target: Path, wheel: Path, candidates: Path, rows: Sequence[Path] = (), peers: Sequence[Path] = ()
) -> None:
    """`rows` are for the benchmark, in place of its built-in ones. `peers` are CUTLASS's launchers."""
    contents = {name: ROOT / name for name in sources.names_in(ROOT)}
    contents["__main__.py"] = HERE / "unpack.py"
    for path in (one for peer in peers for one in (peer, peer.with_suffix(".cubin"))):
        contents[f"build/peers/{path.name}"] = path
    for index, path in enumerate(rows):
        contents[f"{CHOSEN_ROWS}/{index:03}-{path.stem}.csv"] = path
    for path in _files_under(candidates):
        contents[str(shortlist.DEFAULT.relative_to(ROOT) / path.relative_to(candidates))] = path
    if not (needs := sorted(DOWNLOADED.glob("*.whl"))):
        raise BuildError(
            f"{DOWNLOADED} lacks the wheels that the bundle carries: `make gpu-bundle` gets them"
        )
    for path in (wheel, *needs):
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
    parser.add_argument("--peers", nargs="*", type=Path, default=[], help="what `make peers` compiles")
    options = parser.parse_args()
    rows = workload.files_in(commandline.workload_paths(options.workload)) if options.workload else []
    (wheel,) = DIST.glob("tilewright-*.whl")
    build_bundle(BUNDLE, wheel, shortlist.DEFAULT, rows, options.peers)
    print(f"{BUNDLE} ({BUNDLE.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    commandline.run(main)
