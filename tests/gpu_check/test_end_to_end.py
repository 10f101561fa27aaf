"""From measurements to a wheel that obeys them, and `make gpu-check` rehearsed from a bundle of it."""

import html.parser
import os
import re
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from emulator import api
from emulator.environments import TORCH_PYTHON
from generator import BuildError, generate
from generator.compile.toolchain import toolchain_for
from generator.package import build_wheel
from generator.select import shipping
from generator.tune.prepare import prepare
from generator.tune.shortlist import Saved
from gpu_check import bundle
from tests.gpu_check.support import copy_makefiles, statuses
from tests.support.saboteurs import Clock, honest_kernels, native_arch
from tilewright import registry
from tilewright.core.space import Space
from tilewright.measure import workload
from tilewright.measure.timing import Effort
from tilewright.measure.tuning.campaign import Campaign
from tilewright.measure.tuning.worker import Job
from tilewright.runtime.cuda.device import get_device

NAME = "<script>alert(1)</script> & {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Of a space of three variants, the model's last choice is measured fastest."""
    folder = tmp_path_factory.mktemp("built")
    rows = folder / "rows.csv"
    rows.write_text(f"name,op,m,n,k\n{NAME},matmul,64,64,64\n")
    able = honest_kernels(1000)
    baseline, favourite, winner = able[len(able) // 2], able[0], able[-1]
    space = Space(lambda arch: [(favourite,), (winner,)], lambda arch: [(baseline,)])
    arch, entries = native_arch(), workload.read([rows])
    job = Job(
        Saved(folder / "shortlist"), folder / "measured", Effort(2, 1), clock=Clock({winner.name: 4.25})
    )

    with pytest.MonkeyPatch.context() as patch:
        chosen = {"matmul": space, "tensor_map": registry.spaces()["tensor_map"]}
        patch.setattr(registry, "spaces", lambda: chosen)
        assert winner not in shipping.decide(arch, entries).kernels
        prepare({arch: get_device(0).gpu}, entries, job.folder, toolchain_for("13"), job.shortlist.folder)
        Campaign(job).run()

        with rows.open("a") as file:
            file.write("never timed,matmul,32,64,64\n")
        choices = {"archs": arch, "workload": rows, "measurements": job.folder, "output": folder / "cubins"}
        patch.setattr(sys, "argv", ["generate", *(f"--{name}={value}" for name, value in choices.items())])
        generate.main()
    wheel = build_wheel(folder / "cubins", folder / "dist")
    return SimpleNamespace(
        folder=folder, rows=rows, wheel=wheel, shortlist=job.shortlist.folder, winner=winner.name
    )


def test_the_wheel_runs_the_measured_winner_on_that_gpu_only(built, tmp_path):
    zipfile.ZipFile(built.wheel).extractall(tmp_path)

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    def explain(*words):
        return python("-m", "tilewright", "explain", "matmul", "n=64", "k=64", *words)

    assert f"runs {built.winner}" in explain("m=64")
    assert f"measured on {get_device(0).name}: 4.2 us" in explain("m=64")
    assert "measured" not in explain("m=32") and "modelled" in explain("m=32")
    if "emulated" in get_device(0).name:
        assert "measured" not in explain("m=64", "--gpu=h100")
    plan = "import tilewright as tw; x = tw.empty((64, 64), 'bfloat16'); print(tw.plan(tw.linear, x, x))"
    assert built.winner in python("-c", plan)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self.links = [], [[]], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if data.strip():
            self.rows[-1].append(data.strip())

    def row(self, first_cell):
        return next(row for row in self.rows if row[:1] == [first_cell])


def test_the_report_is_self_contained_and_keeps_names_as_text(built):
    page = Page((built.folder / "report.html").read_text())
    assert "script" not in page.tags and all(link.startswith("#") for link in page.links)
    assert "polyline" in page.tags
    _, _, variant, microseconds, basis = page.row(NAME)
    assert (variant, microseconds, basis) == (
        built.winner,
        "4.2",
        f"measured on {get_device(0).gpu.identity}",
    )
    assert page.row("never timed")[4].startswith("modelled")
    choice, variant = (row for row in page.rows if row[:1] == [built.winner])
    assert choice[1].startswith("saves") and choice[5].startswith(NAME)
    _, threads, registers, shared_kib, main_loop, *_ = variant
    assert int(threads) % 32 == 0 and 16 <= int(registers) <= 255 and 0 < float(shared_kib) <= 227
    assert " MMA + " in main_loop


def test_the_report_opens_with_the_summary_and_folds_all_else_away(built):
    text = (built.folder / "report.html").read_text()
    unfolded = Page(re.sub(r"<details.*?</details>", "", text, flags=re.DOTALL))
    assert unfolded.row("measured rows")[1] == "1" and unfolded.tags.count("table") == 1
    assert "<details open" not in text


def test_no_bundle_is_made_without_the_wheels_that_it_carries(built, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "DOWNLOADED", tmp_path)
    with pytest.raises(BuildError, match="lacks the wheels"):
        bundle.build_bundle(tmp_path / "gpu-check.zip", built.wheel, built.shortlist)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def offline(built):
    """A checkout with a bundle but no environment, and a Python without the package's needs.

    The frameworks' tests need the whole wheel, so test_steps.py rehearses their steps.
    """
    root = built.folder / "offline"
    copy_makefiles(root)
    bundle.build_bundle(root / "build/gpu-check.zip", built.wheel, built.shortlist, [built.rows])

    subprocess.run([TORCH_PYTHON, "-m", "venv", "--without-pip", root / "python"], check=True)
    (theirs,), (ours,) = (
        home.glob("lib/*/site-packages") for home in (TORCH_PYTHON.parents[1], root / "python")
    )
    for package in theirs.iterdir():
        if not any(
            name in package.name for name in ("cffi", "pycparser", "ml_dtypes", "jax", "torch", "triton")
        ):
            (ours / package.name).symlink_to(package)
    return root


def rehearse(root, *command, **emulator):
    environment = {**api.environment(**emulator), "PYTHONPATH": "", "MAKEFLAGS": ""}
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_make_gpu_check_runs_from_the_bundle(offline, emulator):
    done = rehearse(offline, "make", "gpu-check", "PYTHON=python/bin/python", gpus="h100:4")
    results = offline / "build/gpu-check"
    assert done.returncode == 0, done.stdout + done.stderr + (results / "log.txt").read_text()
    summary = (results / "summary.txt").read_text()
    assert summary.startswith("REHEARSAL") and summary in done.stdout
    assert statuses(summary) == {
        **dict.fromkeys(["variants", "chain", "tma-store", "first-load"], "passed"),
        **dict.fromkeys(["im2col-corners", "element-strides", "narrow-rows", "interleave"], "passed"),
        **dict.fromkeys(["im2col-w", "im2col-w128"], "skipped"),
        **dict.fromkeys(
            ["torch", "torch-ops", "cupy", "jax", "jax-ops", "calibration", "sanitizer"], "skipped"
        ),
        **dict.fromkeys(["benchmark", "tuning"], "rehearsed"),
    }
    assert "overruns a row by up to 14 bytes" in summary
    assert "2 of 2 rows checked" in summary and "0 candidates dropped" in summary
    # No time of the emulator's is kept or shown.
    assert {path.name for path in results.iterdir()} == {"bench.json", "bench.md", "log.txt", "summary.txt"}
    assert " us " not in done.stdout + (results / "log.txt").read_text()


def test_the_check_fails_where_kernels_write_nothing(offline, emulator):
    steps = ["variants", "chain", "tma-store", "im2col-corners", "first-load", "benchmark", "tuning"]
    done = rehearse(
        offline, "python/bin/python", "build/gpu-check.zip", "--only", *steps, gpus="h100:4", execute=0
    )
    assert (done.returncode, statuses(done.stdout)) == (1, dict.fromkeys(steps, "FAILED"))


def test_the_check_says_so_where_there_is_no_gpu(offline, emulator):
    done = rehearse(offline, "python/bin/python", "build/gpu-check.zip", gpus="")
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith(
        "error: the NVIDIA driver found no GPU"
    )
