"""The toolchains, the cache and the folder that the loader reads."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from generator import BuildError
from generator.compile import compiler
from generator.compile.publish import publish
from generator.compile.render import TEMPLATES
from generator.compile.toolchain import PACKAGES, toolchain_for
from tests.generator.tiny import edit, fill, write_templates
from tests.support.paths import ROOT
from tilewright import files
from tilewright.runtime import library

both_toolchains = pytest.mark.parametrize("cuda", ["13", "12"])


@pytest.fixture
def build(tmp_path):
    templates = write_templates(tmp_path / "templates")

    def build(*values, cuda="12"):
        return compiler.compile_all(map(fill, values), toolchain_for(cuda), tmp_path / "cache", templates)

    return build


def test_a_comment_does_not_assemble_again(build, tmp_path, monkeypatch):
    (before,) = build(7)
    edit(tmp_path / "templates/inner.cuh", "1000;", "1000;  // Why.")
    monkeypatch.setattr(toolchain_for("12"), "assemble", None)
    (after,) = build(7)
    assert after.folder != before.folder and after.cubin.read_bytes() == before.cubin.read_bytes()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1] + b"?"], ids=["empty", "altered"]
)
def test_whatever_is_damaged_in_the_cache_is_made_again(build, damage):
    def contents():
        (one,) = build(7)
        return one.cubin.read_bytes(), one.ptx, one.registers, one.disassembly

    whole, (compiled,) = contents(), build(7)
    for name in (compiled.cubin.name, "kernel.cubin", "kernel.ptx", "ptxas.log", "kernel.sass"):
        path = compiled.folder / name
        path.write_bytes(damage(path.read_bytes()))
        assert contents() == whole, name


@pytest.mark.parametrize("damaged", ["kernel.cubin", "compact-*.cubin"])
def test_damage_does_not_spread_to_a_kernel_with_the_same_ptx(build, tmp_path, damaged):
    (before,) = build(7)
    image, code = before.cubin.read_bytes(), before.code
    for path in (*before.folder.glob(damaged), before.folder / "kernel.sass"):
        path.write_bytes(b"")
    edit(tmp_path / "templates/inner.cuh", "1000;", "1000;  // Why.")
    (after,) = build(7)
    assert (after.cubin.read_bytes(), after.code) == (image, code)


def identities(compiled):
    return [(one.cubin, one.cubin.stat().st_mtime_ns) for one in compiled]


@both_toolchains
def test_a_cubin_carries_its_ptx_and_no_path(build, tmp_path, cuda):
    (compiled,) = build(7, cuda=cuda)
    image = compiled.cubin.read_bytes()
    assert b".entry fill_7(" in image and b"7000" in image
    assert not any(str(path).encode() in image for path in (tmp_path, ROOT, PACKAGES))
    assert toolchain_for(cuda).cuda_major == int(cuda)


@both_toolchains
@pytest.mark.parametrize(
    ("mistake", "complaint"), [("kScael;", "kScael"), ("int unused;", "never referenced")]
)
def test_an_error_or_a_warning_fails_the_build_and_leaves_nothing(build, tmp_path, cuda, mistake, complaint):
    edit(tmp_path / "templates/fill.cu.j2", "  *out", f"  {mistake}\n  *out")
    with pytest.raises(BuildError, match=f"(?s)^fill_7: .*{complaint}"):
        build(7, cuda=cuda)
    assert list((tmp_path / "cache").iterdir()) == []


def test_a_toolkit_is_named_by_version_or_folder():
    assert toolchain_for(str(PACKAGES / "cu13")).name == toolchain_for("13").name
    with pytest.raises(BuildError, match="CUDA=11 must be 13, 12, or"):
        toolchain_for("11")


def test_only_what_changed_is_compiled_again(build, tmp_path):
    first = identities(build(2, 1, 2))
    assert identities(build(1, 2, 3))[:2] == first
    assert identities(build(1, cuda="13")) != first[:1]

    header = tmp_path / "templates/inner.cuh"
    edit(header, "1000", "3000")
    assert "6000" in build(2)[0].ptx
    edit(header, "3000", "1000")
    assert identities(build(1, 2)) == first


@both_toolchains
def test_two_clean_builds_in_different_places_are_identical(tmp_path, cuda):
    shipped, tools = library.shipped(), toolchain_for(cuda)
    archs = [arch for arch in shipped.archs if arch.name in tools.targets]
    matmuls = ([name for name in shipped.variants(arch) if name.startswith("scaled")] for arch in archs)
    kernels = [shipped.variants(arch)[max(names)].kernel for arch, names in zip(archs, matmuls, strict=True)]
    contents = []
    for place in (tmp_path / "here", tmp_path / "some where/else"):
        templates = shutil.copytree(TEMPLATES, place / "templates")
        publish(place / "cubins", compiler.compile_all(kernels, tools, place / "cache", templates), tools)
        contents.append({path.name: path.read_bytes() for path in (place / "cubins").rglob("*.*")})
    assert contents[0] == contents[1] and len(contents[0]) > len(kernels)


def test_publishing_replaces_the_whole_folder_or_nothing(build, tmp_path):
    target, tools = tmp_path / "out/cubins", toolchain_for("12")

    def interrupted():
        yield from build(3)
        raise KeyboardInterrupt

    publish(target, build(1, 2), tools)
    publish(target, build(2), tools)
    with pytest.raises(KeyboardInterrupt):
        publish(target, interrupted(), tools)

    assert sorted(path.name for path in target.parent.rglob("*.*")) == ["fill_2.cubin", "manifest.json"]
    (variant,) = library.Library(target).variants(fill(2).arch).values()
    assert (variant.kernel, variant.read()) == (fill(2), build(2)[0].cubin.read_bytes())


LONG_BUILD = """
import sys
from pathlib import Path
from generator import commandline
from generator.compile import compiler, toolchain
from tests.generator.tiny import fill
cache, templates = map(Path, sys.argv[1:])
tools = toolchain.toolchain_for("12")
commandline.run(lambda: compiler.compile_all(map(fill, range(500)), tools, cache, templates))
"""


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_build_keeps_what_had_finished_and_nothing_else(build, tmp_path, stop):
    cache = tmp_path / "cache"
    command = [sys.executable, "-c", LONG_BUILD, cache, tmp_path / "templates"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as child:
        while child.poll() is None and not (any(cache.glob("fill_*")) and any(cache.glob(".partial-*"))):
            time.sleep(0.005)
        os.killpg(child.pid, stop)
        said = child.stderr.read()
    if stop is signal.SIGTERM:
        assert child.returncode == 130 and "Traceback" not in said
        assert not any(cache.glob(".partial-*"))

    finished = {
        folder: int(folder.name.partition("-")[0].removeprefix("fill_")) for folder in cache.glob("f*")
    }
    compiled = build(*finished.values(), 1000)
    assert all(one.code and one.registers for one in compiled)
    assert (
        set(cache.iterdir()) - {cache / compiler.BY_PTX} == {one.folder for one in compiled} > set(finished)
    )


def test_two_builds_at_once_compile_a_kernel_once(build, monkeypatch):
    tools, compiling, calls = toolchain_for("12"), threading.Event(), []
    to_ptx = tools.to_ptx

    def slowly(*arguments):
        calls.append(arguments)
        compiling.set()
        time.sleep(0.3)
        to_ptx(*arguments)

    monkeypatch.setattr(tools, "to_ptx", slowly)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(build, 7)
        assert compiling.wait(60)
        assert identities(build(7)) == identities(first.result())
    assert len(calls) == 1


def test_only_abandoned_scratch_folders_are_swept(tmp_path):
    abandoned = tmp_path / ".partial-tilewright-killed"
    with files.scratch_beside(tmp_path / "first") as in_use:
        (abandoned / "new").mkdir(parents=True)
        files.write_file(tmp_path / "second", "text")
        assert in_use.exists() and not abandoned.exists()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["text"]
