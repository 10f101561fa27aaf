import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tilewright as tw
from generator import BuildError
from generator.package import build_wheel
from tests.support.paths import CUBINS, ROOT

USE = """
import sys, ml_dtypes, numpy as np, tilewright as tw
assert tw.__file__.startswith(sys.prefix) and tw.is_available()
x = np.arange(64 * 72).reshape(64, 72) % 5 - 2
on_device = tw.asarray(x, "bfloat16")
for _ in range(2):
    assert (tw.linear(on_device, on_device).numpy() == x @ x.T).all()
on_device.__dlpack__()
"""


def output_of(*command, **options):
    child = subprocess.run(command, capture_output=True, text=True, **options)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    dist = tmp_path_factory.mktemp("wheel") / "dist"
    dist.mkdir()
    (dist / "tilewright-0.0.0-older.whl").touch()
    return build_wheel(CUBINS, dist)


@pytest.fixture(scope="module")
def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_one_wheel_serves_every_python_from_3_10(wheel):
    assert wheel.name.startswith(f"tilewright-{tw.__version__}-cp310-abi3-linux_")
    assert list(wheel.parent.parent.rglob("*")) == [wheel.parent, wheel]


def test_it_holds_the_package_its_c_modules_and_the_kernels_and_nothing_else(contents):
    package = ROOT / "pkg/tilewright"
    sources = {path for pattern in ("*.py", "*.pyi", "py.typed") for path in package.rglob(pattern)}
    expected = {
        *(f"tilewright/{path.relative_to(package)}" for path in sources),
        *(f"tilewright/cubins/{path.relative_to(CUBINS)}" for path in CUBINS.rglob("*.*")),
        *(f"tilewright/runtime/{module}.abi3.so" for module in ("_launcher", "_reader", "_capsules")),
    }
    assert {name for name in contents if ".dist-info/" not in name} == expected


def test_it_needs_only_cffi_and_numpy_and_carries_its_licence(contents):
    info = f"tilewright-{tw.__version__}.dist-info"
    metadata = contents[f"{info}/METADATA"].decode()
    assert set(re.findall(r"Requires-Dist: (\w+)", metadata)) == {"cffi", "numpy", "ml_dtypes"}
    assert b"Apache License" in contents[f"{info}/licenses/LICENSE"]


def test_it_records_no_path_of_the_machine_that_built_it(wheel, contents):
    paths = [str(path).encode() for path in (ROOT, wheel.parent.parent, sys.prefix, sys.base_prefix + "/lib")]
    assert [name for name, data in contents.items() if any(path in data for path in paths)] == []


def test_its_c_modules_link_only_the_c_library(contents, tmp_path):
    for name in (name for name in contents if name.endswith(".so")):
        (tmp_path / "module.so").write_bytes(contents[name])
        dynamic = output_of("readelf", "--dynamic", tmp_path / "module.so")
        assert set(re.findall(r"NEEDED.*\[(.+?)\.so", dynamic)) <= {"libc", "libdl", "libpthread"}, name
        assert not re.search("RPATH|RUNPATH", dynamic), name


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
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output_of(python, "-m", "venv", "--without-pip", folder, env=env)
    installed = folder / "bin/python"
    pip = (sys.executable, "-m", "pip", "--python", installed)
    output_of(*pip, "install", "--no-compile", "--only-binary=:all:", wheel, env=env)
    # With no compiler on the path.
    env["PATH"] = str(folder / "bin")
    output_of(installed, "-I", "-c", USE, env=env, cwd=folder)
    assert "runs the" in output_of(installed, "-I", "-m", "tilewright", "info", env=env, cwd=folder)


def test_it_installs_in_a_clean_environment_and_runs(wheel, tmp_path):
    install_and_use(sys.executable, wheel, tmp_path)


def test_it_runs_under_other_versions_of_python(wheel, tmp_path):
    pythons = other_pythons()
    if not pythons:
        pytest.skip("no other Python 3.10+ was found")
    for python in pythons:
        install_and_use(python, wheel, tmp_path / python.name)


def test_kernels_compiled_from_other_source_are_not_packed(tmp_path):
    cubins = shutil.copytree(CUBINS, tmp_path / "cubins")
    manifest = json.loads((cubins / "manifest.json").read_text())
    manifest["variants"]["sm_90a"][0]["source"] = "0" * 64
    (cubins / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BuildError, match="has changed since it was compiled: run `make generate`"):
        build_wheel(cubins, tmp_path / "dist")
    assert not (tmp_path / "dist").exists()


def test_a_damaged_kernel_is_not_packed(tmp_path):
    cubins = shutil.copytree(CUBINS, tmp_path / "cubins")
    damaged = min(cubins.rglob("*.cubin"))
    damaged.write_bytes(b"")
    with pytest.raises(tw.DriverError, match=damaged.name):
        build_wheel(cubins, tmp_path / "dist")
