"""GPUS=: a new GPU is one entry of data."""

import dataclasses
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from emulator.api import environment
from generator import WORKLOADS, BuildError, commandline
from generator.compile.toolchain import toolchain_for
from generator.inputs import gpus
from generator.select import shipping
from tests.runtime.support import run_python
from tests.support.paths import SITE
from tilewright.cli import describe
from tilewright.errors import UnsupportedError
from tilewright.hardware import ARCHS, GPUS, archs_for, best_arch, tuning_target
from tilewright.runtime.cuda.device import get_device

FORMAT_1 = Path(__file__).parents[1] / "data/gpus-format-1.toml"
ORIN = """
[[gpu]]
name = "orin"
capability = "8.7"
sms = 16
shared_kib = 163
l2_mib = 4
clock_ghz = 1.3
tensor_tflops = 42.6
dram_gb_per_s = 205
"""


def archs_of(*arguments):
    options = commandline.parser_for("").parse_args(list(map(str, arguments)))
    return {arch.name: arch for arch in commandline.archs_of(options, toolchain_for(options.cuda))}


@pytest.fixture
def file_of(tmp_path):
    def write(text):
        (tmp_path / "my.toml").write_text(text)
        return str(tmp_path / "my.toml")

    return write


def test_format_1_reads_whole():
    b300, pcie = gpus.read(str(FORMAT_1))
    assert (b300.name, b300.product, b300.capability) == ("b300", "NVIDIA B300", (10, 3))
    assert (b300.target, b300.family, b300.sms) == ("sm_103a", "tcgen05", 148)
    assert (b300.shared_bytes, b300.l2_bytes) == (227 << 10, 126 << 20)
    assert (b300.clock, b300.dram_bandwidth) == (1.9e9, 8e12)
    assert b300.tensor_flops == pytest.approx(2250e12, rel=1e-3)
    assert (pcie.target, pcie.family, pcie.product) == ("sm_90a", "wgmma", "h100-pcie")


@pytest.mark.parametrize(("name", "capability"), [("b300", "10.3"), ("spark", "12.1")])
def test_a_description_replaces_a_built_in_gpu_that_shares_its_target(file_of, name, capability):
    text = ORIN.replace("orin", name).replace("8.7", capability).replace("163", "228")
    own = f"sm_{capability.replace('.', '')}a"
    archs = archs_of("--gpus", file_of(text))
    assert archs.keys() == {*ARCHS, own} and tuning_target(archs[own]).sms == 16
    assert GPUS[name] in ARCHS[GPUS[name].target].gpus[1:]


def test_described_gpus_add_targets_and_are_the_ones_tuned_for():
    archs = archs_of("--gpus", FORMAT_1)
    assert archs.keys() == {*ARCHS, "sm_103a"}
    assert [tuning_target(archs[name]).name for name in ("sm_80", "sm_90a")] == ["a100", "h100-pcie"]
    assert best_arch(archs.values(), (10, 3)).name == "sm_103a"
    assert best_arch(archs.values(), (10, 0)).name == "sm_100f"


def test_the_description_changes_what_is_tuned():
    entries = commandline.entries_of(str(WORKLOADS / "scaled_matmul.csv"))
    sxm, pcie = (
        shipping.decide(archs["sm_90a"], entries).picks for archs in (ARCHS, archs_of("--gpus", FORMAT_1))
    )
    assert all(slow.microseconds > fast.microseconds for fast, slow in zip(sxm, pcie, strict=True))


def test_a_jetsons_cubins_run_nowhere_else(file_of):
    archs = archs_for(gpus.read(file_of(ORIN))).values()
    assert [bool(best_arch(archs, (8, minor))) for minor in (6, 7, 9)] == [False, True, False]
    assert best_arch(ARCHS.values(), (10, 1)) is None


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("sms = 16\n", "", "it lacks sms"),
        ("sms = 16", "sm = 16", "sm is none of name, capability, sms"),
        ("sms = 16", "sms = 16.5", "sms is 16.5; it must be a whole number from 1 to 1024"),
        ("sms = 16", "sms = true", "sms is True"),
        ("= 163", "= 166912", "shared_kib is 166912; it must be a whole number from 99 to 1024"),
        ('"8.7"', '"8.9"', "shared_kib is 163; a block can have 99 at compute capability 8.9"),
        ("= 1.3", "= 1300", "clock_ghz is 1300"),
        ("= 205", '= "205"', "dram_gb_per_s is '205'"),
        ("= 205", "= nan", "dram_gb_per_s is nan"),
        ('"orin"', '"AGX Orin"', "name is 'AGX Orin'; it must be one word"),
        ('"8.7"', "87", 'capability is 87; it must be such as "10.3"'),
        ('"8.7"', '"7.5"', "the kernels need 8.0 or newer"),
        ('"8.7"', '"8.7"\nfamily = "wgmma"', "family is 'wgmma'; it must be sync for compute capability 8.x"),
        ('"8.7"', '"13.0"', "family is None; it must be sync or wgmma or tcgen05"),
        ('"8.7"', '"9.0"\nfamily = "sync"', "sm_90a is built as wgmma"),
        ('"8.7"', '"8.7"\ntarget = "sm_89"', "do not run on compute capability 8.7"),
        ('"8.7"', '"8.7"\ntarget = "orin"', "target is 'orin'"),
        ('"8.7"', '"10.3"\ntarget = "sm_103"', "try sm_103a"),
        ("[[gpu]]", "format = 2\n[[gpu]]", "format is 2; this version reads format 1"),
        ("[[gpu]]", "[gpu]", r"it must hold \[\[gpu\]\] tables"),
        ("[[gpu]]", ORIN + "[[gpu]]", "gpu 2: name is 'orin', which an earlier GPU has"),
    ],
)
def test_a_bad_description_is_named(file_of, old, new, words):
    with pytest.raises(BuildError, match=rf"my\.toml.*{words}"):
        gpus.read(file_of(ORIN.replace(old, new)))


def test_an_unknown_target_says_how_to_describe_it():
    with pytest.raises(UnsupportedError, match=r"unknown architecture 'sm_103a'.*GPUS=my\.toml"):
        archs_of("--archs", "sm_103a")


def test_a_target_that_the_toolchain_lacks_is_left_out_only_if_nobody_asked_for_it(file_of, capsys):
    assert archs_of("--cuda", "12").keys() == ARCHS.keys() - {"sm_110f"}
    assert "leaving out sm_110f" in capsys.readouterr().out
    with pytest.raises(BuildError, match=r"ptxas 12.* cannot compile for sm_110f"):
        archs_of("--cuda", "12", "--archs", "sm_110f")
    with pytest.raises(BuildError, match="cannot compile for sm_130a"):
        archs_of("--gpus", file_of(ORIN.replace('"8.7"', '"13.0"\nfamily = "sync"')))


def test_a_description_is_read_off_the_devices(file_of):
    env = environment(gpus="l40s:7,h100,l40s:7")
    ada, hopper = gpus.read(file_of(run_python("-m", "tilewright", "describe", env=env).stdout))
    assert (ada.target, ada.sms, ada.shared_bytes, ada.l2_bytes) == ("sm_89", 7, 99 << 10, 96 << 20)
    assert hopper.tensor_flops == pytest.approx(GPUS["h100"].tensor_flops, rel=1e-3)
    script = "from generator.inputs import gpus; print(gpus.read('device'))"
    assert run_python("-c", script, env=env).stdout.strip() == str([ada, hopper])


def test_a_card_that_is_too_old_is_passed_over_unless_it_is_the_only_one(monkeypatch):
    good = get_device(0)
    old_gpu = dataclasses.replace(good.gpu, product="T400", capability=(7, 5))
    devices = [SimpleNamespace(gpu=old_gpu, attribute=good.attribute), good]
    monkeypatch.setattr(describe, "get_device", devices.__getitem__)
    monkeypatch.setattr(describe, "device_count", devices.__len__)
    assert [gpu.capability for gpu in gpus.read("device")] == [good.gpu.capability]
    devices.pop()
    with pytest.raises(BuildError, match=r"T400: capability is 7\.5"):
        gpus.read("device")


@pytest.mark.parametrize("every_op", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_regenerating_for_a_gpu_that_does_not_ship(tmp_path, every_op):
    package = shutil.copytree(SITE / "tilewright", tmp_path / "tilewright", ignore=lambda *_: ["cubins"])
    (tmp_path / "my.csv").write_text("op,m,n,k\nscaled_matmul,4096,4096,4096\n")
    choices = ("--gpus", FORMAT_1, "--archs", "sm_103a", "--workload", tmp_path / "my.csv")
    names = "" if every_op else "^scaled_matmul.*(_ld|_pair)$"
    run_python("-m", "tests.support.narrow", names, *choices, "--output", package / "cubins")

    env = environment(gpus="b300:4") | {"PYTHONPATH": str(tmp_path)}
    report = run_python("-m", "tilewright", "check", env=env).stdout
    assert "runs the sm_103a kernels" in report and re.search(r"(\d+) of \1 kernels passed", report)
    row = ("scaled_matmul", "m=4096", "n=4096", "k=4096")
    explained = run_python("-m", "tilewright", "explain", *row, "--gpu", "b300", env=env).stdout
    assert "on NVIDIA B300, 148 SMs" in explained and "runs scaled_matmul_sm103a_" in explained
