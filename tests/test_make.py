"""make takes choices as they were typed, passes over none in silence, and may run beside another make."""

import functools
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.make import run_make
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("given", "meant"),
    [("ARCH", "ARCHS"), ("ACRHS", "ARCHS"), ("workload", "WORKLOAD"), ("GPU", "GPUS"), ("TEST", "TESTS")],
)
def test_a_misspelt_variable_stops_make(given, meant):
    done = run_make("-n", "clean", f"{given}=x")
    assert done.returncode != 0 and f"there is no {given}=; the nearest is {meant}=" in done.stderr


def test_the_variables_of_other_software_pass():
    others = ("CXX=g++", "CUDA_HOME=/x", "CUDA_VISIBLE_DEVICES=1", "EMULATOR_GPUS=h100", "PYTHONPATH=.")
    done = run_make("-n", "clean", "ARCHS=sm_80", *others)
    assert (done.returncode, done.stderr) == (0, "")


def test_architectures_in_the_environment_get_a_warning():
    assert "ARCHS in the environment is ignored" in run_make("-n", "clean", ARCHS="sm_90a").stderr
    assert run_make("-n", "clean", "ARCHS=sm_80", ARCHS="sm_90a").stderr == ""
    assert run_make("-n", "clean", ARCHS="x86_64").stderr == ""


@pytest.mark.parametrize("name", ["WORKLOAD", "CONFIGS", "GPUS", "KERNELS", "CUDA", "ARCHS"])
def test_a_choice_reaches_the_generator_as_it_was_typed(name):
    text = """Bob's "big" `shapes`; (1,2) & *.csv"""
    said = run_make("-n", "generate", f"{name}={text}").stdout
    (words,) = (shlex.split(line) for line in said.splitlines() if "generator.generate" in line)
    assert words[words.index(f"--{name.lower()}") + 1] == text


def test_a_makefile_quotes_no_variable_by_hand():
    included = re.findall(r"^include (\S+)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for name in ("Makefile", *included):
        assert not re.search(r"""['"]\$\([A-Z_]+\)""", (ROOT / name).read_text()), name


def test_two_makes_at_once_build_a_file_once(tmp_path):
    made, log = tmp_path / "made", tmp_path / "log"
    (tmp_path / "slow.mk").write_text(
        f"{made}: Makefile\n\t@$(ONCE) echo once >> {log} && sleep 0.5 && touch $@\n"
    )
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(run_make, "-f", "Makefile", "-f", tmp_path / "slow.mk", made) for _ in range(2)]
    assert [run.result().returncode for run in runs] == [0, 0] and log.read_text() == "once\n"


def test_the_package_stays_whole_while_other_makes_link_it(tmp_path):
    (tmp_path / "link.mk").write_text(f"link:\n\t$(call link_package,{tmp_path})\n")
    link = functools.partial(run_make, "-f", "Makefile", "-f", tmp_path / "link.mk", "link")
    package = tmp_path / "site/tilewright"
    assert link().returncode == 0
    (package / "moved.py").symlink_to(tmp_path / "nothing")
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(link) for _ in range(3)]
        while not all(run.done() for run in runs):
            assert (package / "__init__.py").exists() and (package / "cubins").is_symlink()
    assert [run.result().stderr for run in runs] == [""] * 3 and not (package / "moved.py").is_symlink()
