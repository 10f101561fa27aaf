"""`bench`, `tune` and TILEWRIGHT_MEASUREMENTS, from a wheel of a few kernels in a clean environment."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from generator.package import build_wheel
from generator.select import shipping
from tests.packaging.installing import Environment
from tests.support.cubins import publish_kernels
from tests.support.saboteurs import ROW, honest_kernels, native_arch
from tilewright import registry
from tilewright.core.space import Space
from tilewright.measure import workload
from tilewright.runtime import measurements
from tilewright.runtime.cuda.device import get_device

THE_ROW = f"matmul {ROW}"
# The command, with the times that a test wants. Its worker imports this file too.
WITH_A_CLOCK = """
import sys
from tilewright.__main__ import main
from tilewright.measure import timing

def clock(stream, graph, who):
    return 4.25 if getattr(who, "variant", "") == {winner!r} else 8.0

if __name__ == "__main__":
    timing.clock_for = lambda gpu: clock
    sys.exit(main([*sys.argv[1:], "--effort", "2", "1"]))
"""
USE = """
import sys, tilewright as tw
x = tw.zeros((64, 64), "bfloat16")
print(*tw.plan(tw.linear, x, x).kernels)
print("tilewright.runtime.measurements" in sys.modules, "tilewright.measure" in sys.modules)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder, kernels = tmp_path_factory.mktemp("installed"), honest_kernels(3)
    auxiliaries = [other for kernel in kernels for other in kernel.auxiliaries]
    cubins = publish_kernels(folder / "cubins", {*kernels, *auxiliaries})
    environment = Environment(folder / "venv")
    environment.install(build_wheel(cubins, folder / "dist"))
    (folder / "clocked.py").write_text(WITH_A_CLOCK.format(winner=kernels[1].name))

    def python(*arguments, status=0, **variables):
        bare = {**os.environ, "PYTHONPATH": "", "PATH": str(environment.python.parent), **variables}
        bare.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some twenty starts would compile NumPy
        command = [environment.python, *arguments]
        child = subprocess.run(command, cwd=folder, env=bare, capture_output=True, text=True)
        assert child.returncode == status, child.stdout + child.stderr
        return child.stdout + child.stderr

    return SimpleNamespace(folder=folder, python=python, kernels=kernels, names=[one.name for one in kernels])


@pytest.fixture(scope="module")
def tuned(wheel):
    """The file in which the model's second choice is the fastest."""
    assert "export TILEWRIGHT_MEASUREMENTS=" in wheel.python(
        "clocked.py", "tune", "--row", THE_ROW, "-o", "my.tsv"
    )
    return wheel.folder / "my.tsv"


def test_bench_checks_the_rows_and_gives_no_emulated_time(wheel, emulator):
    (wheel.folder / "w.csv").write_text("name,op,m,n,k\nmine,matmul,64,64,64\nother,add,8,8\n")
    printed = wheel.python("-m", "tilewright", "bench", "w.csv", "-o", "checked")
    assert f"| `mine` | `{THE_ROW}` | `right` |" in printed and "`skipped: no kernel in this wheel" in printed
    assert "an emulator's times are not speeds" in printed and " us" not in printed
    saved = json.loads((wheel.folder / "checked/bench.json").read_text())
    assert [(row["checked"], row["median_us"]) for row in saved["rows"]] == [(True, {}), (False, {})]
    assert not (wheel.folder / "checked/bench.svg").exists()

    again = wheel.python("-m", "tilewright", "bench", "w.csv", "-o", "checked", "--op", "matmul")
    assert "1 rows are kept" in again and "`other`" not in again


def test_bench_has_its_own_rows(wheel):
    assert " of 63 rows on " in wheel.python("-m", "tilewright", "bench", "--seconds", "0")


def test_bench_names_a_missing_torch_and_times_the_tuned_choice(wheel, tuned):
    printed = wheel.python(
        "clocked.py", "bench", "--row", THE_ROW, "-o", "timed", TILEWRIGHT_MEASUREMENTS="my.tsv"
    )
    assert "torch left out 1 row(s): `it is not installed" in printed and "| 8.0 |" in printed
    assert "TILEWRIGHT_MEASUREMENTS `my.tsv`" in printed and "timed/bench.svg" in printed
    assert (
        json.loads((wheel.folder / "timed/bench.json").read_text())["rows"][0]["kernels"][0] == wheel.names[1]
    )


def test_tune_checks_the_variants_and_keeps_nothing_of_the_emulators(wheel, emulator):
    printed = wheel.python("-m", "tilewright", "tune", "--row", THE_ROW, "-o", "emulated.tsv")
    assert "checked" in printed and "times are not speeds" in printed and " us" not in printed
    assert measurements.load_file(wheel.folder / "emulated.tsv").results == {}


def test_tune_times_the_shipped_variants_and_resumes(wheel, tuned):
    results = measurements.load_file(tuned).results
    found = {key.variant: result.median_us for key, result in results.items()}
    assert found == dict(zip(wheel.names, (8, 4.25, 8), strict=True))
    before = tuned.read_text()
    assert "0 rows to time" in wheel.python("clocked.py", "tune", "--row", THE_ROW, "-o", "my.tsv")
    assert tuned.read_text() == before


def test_tune_overwrites_no_other_file(wheel, tuned):
    others = {
        "was measured on Another": tuned.read_text().replace(get_device(0).name, "Another"),
        "this is not a file of measurements": "my notes\n",
    }
    for message, text in others.items():
        (wheel.folder / "other.tsv").write_text(text)
        assert message in wheel.python("-m", "tilewright", "tune", "-o", "other.tsv", status=1)
        assert (wheel.folder / "other.tsv").read_text() == text


def test_the_loader_goes_by_the_file_and_says_so(wheel, tuned):
    assert wheel.python("-c", USE).split()[0] == wheel.names[0]
    assert wheel.python("-c", USE).split()[-2:] == ["False", "False"]
    named = {"TILEWRIGHT_MEASUREMENTS": "my.tsv"}
    words = wheel.python("-W", "error", "-c", USE, **named).split()
    assert (words[0], words[-1]) == (wheel.names[1], "False")

    source = f"TILEWRIGHT_MEASUREMENTS={tuned}: 1 problem(s) timed, 0 variant(s) barred"
    assert source in wheel.python("-m", "tilewright", "info", **named)
    explained = wheel.python("-m", "tilewright", "explain", *THE_ROW.split(), **named)
    assert f"runs {wheel.names[1]}" in explained and "4.2 us" in explained and source in explained
    missing = wheel.python("-c", USE, status=1, TILEWRIGHT_MEASUREMENTS="no.tsv")
    assert f"TILEWRIGHT_MEASUREMENTS: {wheel.folder / 'no.tsv'}: No such file" in missing


def test_the_next_build_takes_the_file_as_it_is(wheel, tuned, monkeypatch):
    groups = [(kernel,) for kernel in wheel.kernels]
    monkeypatch.setattr(registry, "spaces", lambda: {"matmul": Space(lambda _: groups, lambda _: groups[:1])})
    shipment = shipping.decide(native_arch(), [workload.parse_row(THE_ROW)], [measurements.load_file(tuned)])
    assert [(pick.kernel.name, pick.microseconds) for pick in shipment.picks] == [(wheel.names[1], 4.25)]
    assert shipment.warnings == []
