"""make wheel: packs the package and the generated kernels."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import zipfile
from pathlib import Path

from generator import BUILD, BuildError, commandline, files
from generator.compile import elf
from generator.compile.render import render
from generator.dist import project, wheel
from generator.generate import CUBINS
from generator.inputs import own_kernels
from tilewright.cli.info import BUILD_RECORD
from tilewright.runtime.library import Library

DIST = BUILD / "dist"
RECORDED_PACKAGES = ("cffi", "deflate", "jinja2", "setuptools")


def build_wheel(cubins: Path, dist: Path, without_kernels: Path | None = None) -> Path:
    """`without_kernels` is setuptools' wheel of the package, if there is one already."""
    own_kernels.adopt_those_beside(cubins)
    _require_current(cubins)
    with files.scratch_beside(dist) as scratch:
        bare = without_kernels or project.call_setuptools("build_wheel", project.copy_to(scratch))
        name, image = _with_kernels(bare, cubins)
        (scratch / name).write_bytes(image)
        dist.mkdir(exist_ok=True)
        built = (scratch / name).replace(dist / name)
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


def _with_kernels(bare: Path, cubins: Path) -> tuple[str, bytes]:
    """The whole wheel's file name and bytes."""
    with zipfile.ZipFile(bare) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    for path in cubins.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            contents[f"tilewright/cubins/{path.relative_to(cubins)}"] = path.read_bytes()

    distribution, version, *_, native = bare.stem.split("-")
    dist_info = f"{distribution}-{version}.dist-info"
    modules = [data for name, data in contents.items() if name.endswith(".so")]
    tag = wheel.platform_tag(native, modules)
    contents[f"{dist_info}/WHEEL"] = contents[f"{dist_info}/WHEEL"].replace(native.encode(), tag.encode())
    contents[f"tilewright/{BUILD_RECORD.name}"] = _describe_build(tag, modules[0]).encode()
    return bare.name.replace(native, tag), wheel.pack(contents, dist_info)


def _describe_build(tag: str, module: bytes) -> str:
    """The kernels' own compilers are in their manifest."""
    packages = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in RECORDED_PACKAGES)
    return (
        f"C modules by {', '.join(elf.compilers(module)) or 'an unnamed compiler'}, for {tag}\n"
        f"packed by Python {platform.python_version()}, {packages}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cubins", type=Path, default=CUBINS)
    parser.add_argument("--dist", type=Path, default=DIST)
    parser.add_argument("--without-kernels", type=Path, help="setuptools' wheel, if there is one already")
    options = parser.parse_args()
    built = build_wheel(options.cubins, options.dist, options.without_kernels)
    print(f"{built} ({built.stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    commandline.run(main)
