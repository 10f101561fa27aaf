import base64
import csv
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tilewright as tw
from generator import BuildError
from generator.compile import elf
from generator.dist.wheel import platform_tag
from generator.package import build_wheel
from tests.packaging.installing import USE, Environment, output_of
from tests.support.cubins import publish_kernels
from tests.support.paths import ROOT
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device


def kernels_used():
    """Those that `Environment.use` runs on device 0."""
    plan = tw.plan(tw.linear, tw.empty((64, 72), "bfloat16"), tw.empty((64, 72), "bfloat16"))
    variants = library.shipped().variants_on(get_device(0))
    return [variants[name].kernel for name in plan.kernels]


def version_of(wheel):
    return wheel.name.split("-")[1]


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    return publish_kernels(tmp_path_factory.mktemp("kernels") / "cubins", kernels_used())


@pytest.fixture(scope="module")
def wheel(cubins, tmp_path_factory):
    dist = tmp_path_factory.mktemp("wheel") / "dist"
    dist.mkdir()
    (dist / "tilewright-0.0.0-older.whl").touch()
    return build_wheel(cubins, dist)


@pytest.fixture(scope="module")
def dist_info(wheel):
    return f"tilewright-{version_of(wheel)}.dist-info"


@pytest.fixture(scope="module")
def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_one_wheel_serves_every_python_from_3_10(wheel):
    assert re.match(rf"tilewright-{tw.__version__}\+k[0-9a-f]{{12}}-cp310-abi3-manylinux_", wheel.name)
    assert list(wheel.parent.parent.rglob("*")) == [wheel.parent, wheel]


def test_it_holds_the_package_its_c_modules_and_the_kernels_and_nothing_else(contents, cubins):
    package = ROOT / "pkg/tilewright"
    patterns = ("*.py", "*.pyi", "*.csv", "py.typed", "native/*.[ch]")
    sources = {path for pattern in patterns for path in package.rglob(pattern)}
    expected = {
        *(f"tilewright/{path.relative_to(package)}" for path in sources),
        *(
            f"tilewright/cubins/{path.relative_to(cubins)}".replace(".cubin", ".cubin.xz")
            for path in cubins.rglob("*.*")
        ),
        "tilewright/toolchain.txt",
        *(
            f"tilewright/runtime/{module}.abi3.so"
            for module in ("_launcher", "_repeat", "_capsules", "_resources")
        ),
    }
    assert {name for name in contents if ".dist-info/" not in name} == expected


def test_it_needs_only_cffi_and_numpy_and_carries_its_licence(contents, dist_info):
    metadata = contents[f"{dist_info}/METADATA"].decode()
    assert set(re.findall(r"Requires-Dist: (\w+)", metadata)) == {"cffi", "numpy", "ml_dtypes"}
    assert b"Apache License" in contents[f"{dist_info}/licenses/LICENSE"]


def test_it_tells_vllm_of_its_backend(contents, dist_info):
    entry_points = contents[f"{dist_info}/entry_points.txt"].decode()
    assert "[vllm.general_plugins]\ntilewright = tilewright.vllm:register\n" in entry_points


def test_it_records_no_path_of_the_machine_that_built_it(wheel, contents):
    paths = [str(path).encode() for path in (ROOT, wheel.parent.parent, sys.prefix, sys.base_prefix + "/lib")]
    assert [name for name, data in contents.items() if any(path in data for path in paths)] == []


def test_its_c_modules_link_only_the_c_library(contents, tmp_path):
    for name in (name for name in contents if name.endswith(".so")):
        (tmp_path / "module.so").write_bytes(contents[name])
        dynamic = output_of("readelf", "--dynamic", tmp_path / "module.so")
        assert set(re.findall(r"NEEDED.*\[(.+?)\.so", dynamic)) <= {"libc", "libdl", "libpthread"}, name
        assert not re.search("RPATH|RUNPATH", dynamic), name


def test_auditwheel_confirms_its_tag(wheel, contents, dist_info):
    tag = wheel.stem.rpartition("-")[2]
    assert tag == f"manylinux_2_17_{platform.machine()}"
    assert f"Tag: cp310-abi3-{tag}\n".encode() in contents[f"{dist_info}/WHEEL"]
    report = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert f'is consistent with the following platform tag: "{tag}"' in report


def test_dlopen_comes_from_the_library_that_has_it_in_an_old_glibc(contents, tmp_path):
    """auditwheel sees only the version. An old loader also insists on the file that is named with it."""
    (tmp_path / "module.so").write_bytes(contents["tilewright/runtime/_launcher.abi3.so"])
    needs = output_of("readelf", "--version-info", tmp_path / "module.so")
    (index,) = re.findall(r"File: libdl\.so\.2 +Cnt: 1\n.* Version: (\d+)", needs)
    symbols = output_of("readelf", "--dyn-syms", "--wide", tmp_path / "module.so")
    assert set(re.findall(rf"(\w+)@\S+ \({index}\)", symbols)) == {"dlopen", "dlsym", "dlerror"}


@pytest.mark.parametrize(
    ("versions", "tag"),
    [
        ({"GLIBC_2.2.5", "GLIBC_2.14"}, "manylinux_2_17_x86_64"),
        ({"GLIBC_2.4", "GLIBC_2.38"}, "manylinux_2_38_x86_64"),
        ({"GLIBC_2.14", "GLIBC_ABI_DT_RELR"}, "linux_x86_64"),
        (set(), "linux_x86_64"),
    ],
)
def test_the_tag_follows_what_the_modules_need(monkeypatch, versions, tag):
    monkeypatch.setattr(elf, "needed_versions", lambda module: versions)
    assert platform_tag("linux_x86_64", [b""]) == tag


def test_its_record_has_the_hash_and_size_of_every_file(contents, dist_info):
    def entry(data):
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        return [f"sha256={digest}", str(len(data))]

    record = f"{dist_info}/RECORD"
    listed = {name: rest for name, *rest in csv.reader(contents[record].decode().splitlines())}
    assert listed == {name: entry(data) for name, data in contents.items()} | {record: ["", ""]}


@pytest.mark.exhaustive
def test_every_shipped_kernel_passes_its_gates_and_the_wheels_are_within_their_sizes(tmp_path):
    def pack(*choices):
        output = ("--output", tmp_path / "cubins", "--no-report")
        output_of(sys.executable, "-m", "generator.generate", *choices, *output)
        built = library.Library(tmp_path / "cubins")
        return {arch.name: list(built.variants(arch)) for arch in built.archs}, build_wheel(
            built.folder, tmp_path / "dist"
        )

    names, whole = pack()
    assert list(names) == ["sm_80", "sm_89", "sm_90a", "sm_100f", "sm_110f", "sm_120f"]
    assert names == {arch.name: list(library.shipped().variants(arch)) for arch in library.shipped().archs}
    assert whole.stat().st_size <= 25_000_000
    for arch in names:
        assert pack("--archs", arch)[1].stat().st_size <= 6_000_000, arch


@pytest.mark.exhaustive
def test_packing_again_elsewhere_gives_the_same_bytes(cubins, wheel, tmp_path):
    assert build_wheel(cubins, tmp_path / "some where/dist").read_bytes() == wheel.read_bytes()


def other_pythons():
    """The oldest and the newest that the wheel supports, of those on the path or beside this one."""
    folders = [*map(Path, os.get_exec_path()), *Path(sys.base_prefix).parent.glob("*/bin")]
    found = {}
    for minor in set(range(10, 20)) - {sys.version_info.minor}:
        for python in filter(Path.exists, (folder / f"python3.{minor}" for folder in folders)):
            if subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
                found[minor] = python
    return [found[minor] for minor in sorted({min(found), max(found)})] if found else []


def install_and_use(python, wheel, folder):
    environment = Environment(folder, python)
    environment.install("--only-binary=:all:", wheel)
    info = environment.use()
    assert "runs the" in info
    assert re.search(r"compiled by nvcc 13.*\nC modules by .*\d.*, for manylinux.*\npacked as version ", info)
    assert f"packed as version {version_of(wheel)} by Python 3" in info
    assert environment.version() == version_of(wheel)
    return environment, info


def test_it_runs_in_a_clean_environment_and_pip_replaces_it_with_one_of_other_kernels(wheel, tmp_path):
    environment, info = install_and_use(sys.executable, wheel, tmp_path / "clean")
    added = next(
        one for one in library.shipped().variants_on(get_device(0)).values() if one.kernel.op == "add"
    )
    other = build_wheel(
        publish_kernels(tmp_path / "cubins", [*kernels_used(), added.kernel]), tmp_path / "dist"
    )
    assert added.kernel.name not in info

    # One of the two is a step down, as pip orders versions.
    for chosen in (other, wheel):
        environment.install(chosen)
        assert environment.version() == version_of(chosen)
        assert (added.kernel.name in environment.use()) == (chosen is other)


@pytest.mark.exhaustive
def test_it_runs_under_other_versions_of_python(wheel, tmp_path):
    pythons = other_pythons()
    if not pythons:
        pytest.skip("no other Python 3.10+ was found")
    for python in pythons:
        install_and_use(python, wheel, tmp_path / python.name)


def test_kernels_compiled_from_other_source_are_not_packed(cubins, tmp_path):
    cubins = shutil.copytree(cubins, tmp_path / "cubins")
    manifest = json.loads((cubins / "manifest.json").read_text())
    (entries,) = manifest["variants"].values()
    entries[0]["source"] = "0" * 64
    (cubins / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BuildError, match="has changed since it was compiled: run `make generate`"):
        build_wheel(cubins, tmp_path / "dist")
    assert not (tmp_path / "dist").exists()


def test_a_damaged_kernel_is_not_packed(cubins, tmp_path):
    cubins = shutil.copytree(cubins, tmp_path / "cubins")
    damaged = min(cubins.rglob("*.cubin"))
    damaged.write_bytes(b"")
    with pytest.raises(tw.DriverError, match=damaged.name):
        build_wheel(cubins, tmp_path / "dist")


def test_kernels_that_another_version_generated_are_not_packed(cubins, tmp_path):
    cubins = shutil.copytree(cubins, tmp_path / "cubins")
    manifest = cubins / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"tilewright.', '"tilewright.elsewhere.'))
    with pytest.raises(tw.DriverError, match=r"describes another version's kernels.*`make generate"):
        build_wheel(cubins, tmp_path / "dist")


@pytest.mark.exhaustive
def test_a_program_frozen_by_pyinstaller_runs(wheel, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.install(wheel, "-r", ROOT / "requirements/freezing.txt")
    (tmp_path / "program.py").write_text(USE)
    alone = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}}
    output_of(environment.python, "-m", "PyInstaller", "program.py", **alone)
    shutil.rmtree(environment.folder)
    output_of(tmp_path / "dist/program/program", **alone)
