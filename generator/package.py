"""make wheel: packs the package and the generated kernels."""

from __future__ import annotations

import argparse
import importlib.metadata
import lzma
import platform
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from generator import BUILD, BuildError, commandline
from generator.compile import elf
from generator.compile.render import render
from generator.dist import platforms, project, wheel
from generator.generate import CUBINS
from generator.inputs import own_kernels
from tilewright import files
from tilewright.cli.info import BUILD_RECORD
from tilewright.runtime.library import COMPRESSED, Library

DIST = BUILD / "dist"
RECORDED_PACKAGES = ("cffi", "jinja2", "setuptools", "wheel")


def build_wheel(
    cubins: Path, dist: Path, without_kernels: Path | None = None, hashed: bool = True, machine: str = ""
) -> Path:
    """`without_kernels` is setuptools' wheel of the package, if there is one already."""
    own_kernels.adopt_those_beside(cubins)
    _require_current(cubins)
    with files.scratch_beside(dist) as scratch:
        bare = without_kernels or project.call_setuptools(
            "build_wheel", project.copy_to(scratch / "project"), machine
        )
        packed = wheel.pack(_with_kernels(bare, cubins, hashed), scratch)
        dist.mkdir(exist_ok=True)
        built = packed.replace(dist / packed.name)
    for older in set(dist.glob("tilewright-*.whl")) - {built}:
        older.unlink()
    return built


def _require_current(cubins: Path) -> None:
    library = Library(cubins)
    for variant in (variant for arch in library.archs for variant in library.variants(arch).values()):
        variant.read()
        if variant.build.source != render(variant.kernel).digest:
            raise BuildError(
                f"the source of {variant} has changed since it was compiled: run `make generate`"
            )


def _with_kernels(bare: Path, cubins: Path, hashed: bool) -> dict[str, bytes]:
    """The whole wheel's files, by path."""
    distribution, release, *_, native = bare.stem.split("-")
    with zipfile.ZipFile(bare) as archive:
        package = {name: archive.read(name) for name in archive.namelist()}
    old_info = f"{distribution}-{release}.dist-info/"
    info = {
        name.removeprefix(old_info): package.pop(name) for name in list(package) if name.startswith(old_info)
    }
    kept = [path for path in cubins.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    with ThreadPoolExecutor() as pool:
        for path, data in pool.map(_as_shipped, kept):
            package[f"tilewright/cubins/{path.relative_to(cubins)}"] = data

    version = f"{release}+{wheel.local_version(package)}" if hashed else release
    modules = [data for name, data in package.items() if name.endswith(".so")]
    tag = wheel.platform_tag(native, modules)
    info["METADATA"] = info["METADATA"].replace(
        f"\nVersion: {release}\n".encode(), f"\nVersion: {version}\n".encode(), 1
    )
    info["WHEEL"] = info["WHEEL"].replace(native.encode(), tag.encode())
    package[f"tilewright/{BUILD_RECORD.name}"] = _describe_build(version, tag, modules[0]).encode()
    return package | {f"{distribution}-{version}.dist-info/{name}": data for name, data in info.items()}


def _as_shipped(path: Path) -> tuple[Path, bytes]:
    """A zip looks back only 32 KiB, and a cubin repeats itself over much more."""
    if path.suffix != ".cubin":
        return path, path.read_bytes()
    return path.with_name(path.name + COMPRESSED), lzma.compress(path.read_bytes())


def _describe_build(version: str, tag: str, module: bytes) -> str:
    """The kernels' own compilers are in their manifest."""
    packages = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in RECORDED_PACKAGES)
    return (
        f"C modules by {', '.join(elf.compilers(module)) or 'an unnamed compiler'}, for {tag}\n"
        f"packed as version {version} by Python {platform.python_version()}, {packages}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cubins", type=Path, default=CUBINS)
    parser.add_argument(
        "--dist", type=Path, help="by default build/dist, or a folder in it for another processor"
    )
    parser.add_argument(
        "--platform", default="", help=f"{' or '.join(platforms.CROSS_PACKAGES)}; by default this machine's"
    )
    parser.add_argument("--without-kernels", type=Path, help="setuptools' wheel, if there is one already")
    parser.add_argument("--public-version", action="store_true", help="with no hash, as an index requires")
    options = parser.parse_args()
    # So that build/dist/*.whl is always the one wheel that this machine can install.
    dist = options.dist or (DIST if platforms.is_native(options.platform) else DIST / options.platform)
    built = build_wheel(
        options.cubins, dist, options.without_kernels, not options.public_version, options.platform
    )
    print(f"{built} ({built.stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    commandline.run(main)
