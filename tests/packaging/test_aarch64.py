"""The wheel for Arm, cross-built, and then installed and used under qemu on the emulated Thor."""

import json
import os
import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pip
import pytest

from emulator import api
from generator.package import build_wheel
from tests.packaging.installing import output_of
from tests.support.cubins import publish_kernels
from tests.support.make import run_make
from tests.support.paths import ROOT
from tilewright.hardware import GPUS
from tilewright.runtime import library

MACHINE = ROOT / "build/aarch64"
QEMU = ("qemu-aarch64-static", "-L", MACHINE / "root")
PYTHON = (*QEMU, MACHINE / "root/usr/bin/python3", "-s")
THOR = api.environment(gpus="thor:4")
SEVERAL_OPS = Path(__file__).with_name("several_ops.py")

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="here every other test is of Arm's wheel"
)


def on_arm(*command, site=""):
    return output_of(*command, env=THOR | {"LD_LIBRARY_PATH": str(MACHINE), "PYTHONPATH": str(site)})


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (
            "aarch64",
            "PLATFORM=aarch64 needs aarch64-linux-gnu-gcc: on Debian or Ubuntu, install it with "
            "`apt-get install gcc-aarch64-linux-gnu`",
        ),
        ("arm's", 'PLATFORM is "arm\'s"; it must be aarch64 or x86_64'),
    ],
)
def test_without_a_cross_compiler_make_stops_at_once_with_one_sentence(name, said, tmp_path):
    for program in ("make", "nproc", "find", "grep"):
        (tmp_path / program).symlink_to(shutil.which(program))
    words = ("wheel", f"PLATFORM={name}", f"PYTHON={sys.executable}", "ARCHS=sm_110f")
    done = run_make("-o", "build/native/.built", *words, PATH=str(tmp_path))
    assert done.returncode and not done.stdout
    assert [line for line in done.stderr.splitlines() if not line.startswith("make")] == [f"error: {said}"]


@pytest.fixture(scope="module")
def here():
    return json.loads(output_of(sys.executable, SEVERAL_OPS, env=THOR))


@pytest.fixture(scope="module")
def wheel(here, tmp_path_factory):
    if not all(map(shutil.which, ("aarch64-linux-gnu-g++", QEMU[0], "apt-get"))):
        pytest.skip("needs Debian, with g++-aarch64-linux-gnu and qemu-user-static")
    folder, shipped = tmp_path_factory.mktemp("arm"), library.shipped()
    variants = shipped.variants(shipped.arch_for(GPUS["thor"]))
    cubins = publish_kernels(folder / "cubins", [variants[name].kernel for name in here["kernels"]])
    return build_wheel(cubins, folder / "dist", machine="aarch64")


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    """Arm's own pip installs it, and so judges its tag."""
    made = run_make(f"-j{os.cpu_count()}", "aarch64-machine")
    assert made.returncode == 0, made.stderr
    folder = tmp_path_factory.mktemp("installed")
    version = on_arm(*PYTHON, "--version").split()[1]
    tags = (
        "--platform=manylinux2014_aarch64",
        "--platform=manylinux_2_17_aarch64",
        "--platform=manylinux_2_28_aarch64",
        f"--python-version={version}",
    )
    output_of(sys.executable, "-m", "pip", "download", "--only-binary=:all:", *tags, "-d", folder, wheel)
    options = (
        "--isolated",
        "--no-index",
        "--no-compile",
        "--find-links",
        folder,
        "--target",
        folder / "site",
    )
    on_arm(*PYTHON, Path(pip.__file__).with_name("__pip-runner__.py"), "install", *options, wheel)
    return folder / "site"


@pytest.mark.exhaustive
def test_its_modules_load_on_any_arm_linux(wheel, tmp_path):
    assert wheel.name.endswith("-cp310-abi3-manylinux_2_17_aarch64.whl")
    with zipfile.ZipFile(wheel) as archive:
        modules = [archive.extract(name, tmp_path) for name in archive.namelist() if name.endswith(".so")]
    assert len(modules) == 4
    for module in modules:
        facts = output_of("readelf", "--wide", "--file-header", "--segments", "--version-info", module)
        assert re.search("Machine: +AArch64", facts)
        assert set(re.findall(r"LOAD .* (0x\w+)\n", facts)) == {"0x10000"}
        assert set(re.findall(r"Name: (\S+)", facts)) == {"GLIBC_2.17"}


@pytest.mark.exhaustive
def test_ops_give_the_same_bits_as_from_this_processor(here, site):
    assert json.loads(on_arm(*PYTHON, SEVERAL_OPS, site=site)) == here | {"machine": "aarch64"}
    info = on_arm(*PYTHON, "-m", "tilewright", "info", site=site)
    assert "for manylinux_2_17_aarch64" in info and "NVIDIA Thor" in info
    on_arm(*PYTHON, "-m", "tilewright", "check", "--only", "add_", site=site)


@pytest.mark.exhaustive
def test_an_export_from_this_processor_runs_on_arm(site, tmp_path):
    examples, cc = (
        ROOT / "examples/export",
        ("aarch64-linux-gnu-gcc", "-std=c11", "-Wall", "-Wextra", "-Werror"),
    )
    options = ("--gpu", "thor", "--sms", "4", "-o", tmp_path)
    output_of(sys.executable, "-m", "tilewright", "export", examples / "mlp.csv", *options)
    sources = examples / "mlp.c", tmp_path / "tw_mlp.c", MACHINE / "libcuda.so.1"
    output_of(*cc, "-O2", f"-I{tmp_path}", *sources, "-o", tmp_path / "mlp")
    assert on_arm(*QEMU, tmp_path / "mlp").startswith("x is now 34\n")
