"""The benchmark. torch cannot use the emulator: its peers are checked on the CPU, and a run has stand-ins."""

import dataclasses
import json
import os
import pty
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest

import tilewright as tw
from emulator.environments import TORCH_PYTHON, TRITON_PYTHON, triton_environment
from tests.measure.bench import stand_ins
from tests.support.paths import ROOT
from tests.support.saboteurs import ROW, honest_kernels
from tilewright import registry
from tilewright.cli._rows import BUILT_IN
from tilewright.dtypes import FLOAT32
from tilewright.hardware import ARCHS, GPUS, tuning_target
from tilewright.measure import progress, workload
from tilewright.measure.bench import report, rivals
from tilewright.measure.bench.campaign import run
from tilewright.measure.bench.results import (
    OURS,
    OURS_IN_16_BITS,
    OURS_WITHOUT_PDL,
    Comparison,
    Results,
    roofline_microseconds,
    saved_in,
)
from tilewright.measure.bench.worker import Job
from tilewright.measure.timing import Effort, Rotation, Stream
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.launch_plan import make_plan

A, B = "a,matmul,64,64,64", "b,matmul,32,64,64"


def entries(folder, *rows):
    (folder / "w.csv").write_text("\n".join(["name,op,m,n,k", *rows]))
    return workload.read([folder / "w.csv"])


def job_for(folder, **changes):
    return Job(folder / "bench", Effort(2, 1), stand_ins.rivals_for, stand_ins.clock)._replace(**changes)


def times(rows):
    return [(row.name, row.microseconds) for row in rows]


@pytest.mark.parametrize(
    "row",
    [
        "matmul m=3 n=64 k=256 weights=int4_zeros",
        "gated_linear m=3 n=64 k=128 weights=nvfp4",
        "grouped_matmul tokens=3 top_k=2 experts=3 n=64 k=128 weights=mxfp4 form=moe",
    ],
)
def test_quantised_rows_meet_our_16_bit_kernel_and_have_a_mean_of_their_own(tmp_path, hopper, row):
    entry = workload.parse_row(row)
    results = run(job_for(tmp_path, rivals_for=stand_ins.nobody), [entry])
    assert [(one.fastest_peer, one.speed, one.declined) for one in results.rows] == [(OURS_IN_16_BITS, 3, {})]
    assert list(results.ratios()) == [f"{entry.op}, quantised"]


def test_compares_our_time_without_pdl_with_the_fastest_peer_that_is_right(tmp_path, capsys, hopper):
    job = job_for(tmp_path)
    run(job, entries(tmp_path, A, B, "again,matmul,32,64,64"))

    found = json.loads((job.output / "bench.json").read_text())
    assert {row["name"]: row["speed"] for row in found["rows"]} == {"a": 2.0, "b": 0.8}
    assert found["ratios"]["matmul"]["geometric_mean"] == pytest.approx(1.6**0.5)
    assert found["ratios"]["matmul"]["worst_row"] == "m=32 n=64 k=64"
    for row in found["rows"]:
        assert row["median_us"][OURS] == 9 and row["kernels"]
        assert "unwritten" in row["declined"]["idle"] and row["declined"]["absent"] == "not installed"
    assert re.search(r"9.0 +10.0 .* 20.0 +2.00x  fast +matmul m=64 n=64 k=64", capsys.readouterr().out)

    page = (job.output / "bench.md").read_text()
    assert "misses the goal" in page and "absent left out 2 row(s): `not installed`" in page
    plotted = [text.text for text in ElementTree.parse(job.output / "bench.svg").iterfind(".//{*}text")]
    assert plotted[-4:] == ["a", "2.00x fast", "b", "0.80x fast"]
    for text in (page, " ".join(plotted)):
        assert found["gpu"] in text and "CUDA 1" in text and tw.__version__ in text


def test_the_two_graphs_differ_only_in_pdl(emulator, hopper):
    device, launched = get_device(0), {}
    with device.current():
        stream, rotation = Stream(), Rotation(ROW.call(), device, Effort(most_calls=2))
        for pdl in (True, False):
            rotation.rehearse(stream, rotation.capture(stream, pdl=pdl))
            rotation.case.judge()
            launched[pdl] = [launch.programmatic for launch in emulator.take_launches()]
    assert launched == {True: [True, True], False: [False, False]}


@pytest.mark.parametrize(
    ("peer", "reason"),
    [
        ("fatal", "crashed: the worker ended with status -9"),
        ("faulting", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("uncapturable", "it synchronises"),
        pytest.param("hanging", "hung: no answer in 15 s", marks=pytest.mark.exhaustive),
    ],
)
def test_a_peer_that_takes_the_worker_down_is_named_and_costs_no_row(tmp_path, peer, reason):
    job = job_for(tmp_path, patience_seconds=15 if peer == "hanging" else 120)
    (row,) = run(job, entries(tmp_path, f"{peer},matmul,64,64,64")).rows
    assert row.speed == 2 and reason in row.declined[peer]


def test_a_framework_that_keeps_failing_is_not_tried_on_every_row(tmp_path):
    rows = entries(tmp_path, A, B, "c,matmul,48,64,64")
    results = run(job_for(tmp_path, rivals_for=stand_ins.broken_framework), rows)
    assert times(results.rows) == [("a", 10), ("b", 10), ("c", 10)]
    assert sorted(row.declined["torch"][:13] for row in results.rows) == [
        *["libcudnn.so.9"] * 2,
        "on an earlier",
    ]
    assert "share of the modelled roofline" in (tmp_path / "bench/bench.svg").read_text()


def test_a_row_that_does_not_fit_fails_alone(tmp_path):
    small, huge = run(job_for(tmp_path), entries(tmp_path, A, "huge,matmul,1048576,64,1048576")).rows
    assert small.speed == 2 and "OUT_OF_MEMORY" in huge.failure


def test_a_row_that_failed_runs_again_and_its_failure_is_kept(tmp_path):
    rows = entries(tmp_path, A)
    assert "status -9" in run(job_for(tmp_path, clock=stand_ins.deadly_clock), rows).rows[0].failure
    again = run(job_for(tmp_path), rows)
    assert again.rows[0].speed == 2 and "status -9" in again.earlier[0].failure


def test_a_run_resumes_and_loses_nothing(tmp_path):
    job, slower = job_for(tmp_path), job_for(tmp_path, clock=stand_ins.slower_clock)
    run(job, entries(tmp_path, A))
    assert times(run(slower, entries(tmp_path, B, A), seconds=0).rows) == [("a", 10)]
    assert times(run(slower, entries(tmp_path, B, A)).rows) == [("b", 20), ("a", 10)]
    assert times(run(slower, entries(tmp_path, A), fresh=True).rows) == [("a", 20)]
    assert times(saved_in(job.output)) == [("b", 20), ("a", 10), ("a", 20)]

    def resumed(job=job):
        return times(run(job, entries(tmp_path, A), seconds=0).rows)

    assert resumed() == [("a", 20)]
    assert resumed(job._replace(effort=Effort(3, 1))) == []
    variant = library.shipped().variants_on(get_device(0))[saved_in(job.output)[-1].kernels[0]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variant, "build", variant.build._replace(machine_code="edited"))
        assert resumed() == []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(get_device(0), "gpu", dataclasses.replace(get_device(0).gpu, product="Another"))
        assert resumed() == []
    assert resumed() == [("a", 20)] and len(saved_in(job.output)) == 3


def test_the_results_of_the_release_are_kept_and_another_file_is_refused(tmp_path):
    row = {
        "name": "old",
        "op": "add",
        "row": "m=1 n=1",
        "kernels": ["k"],
        "median_us": {OURS: 3},
        "speed": None,
    }
    job = job_for(tmp_path)
    job.output.mkdir()
    (job.output / "bench.json").write_text(
        json.dumps({"gpu": "Old", "planned": 1, "ratios": {}, "rows": [row]})
    )
    run(job, entries(tmp_path, A), seconds=0)
    assert [(one.gpu, one.median_us) for one in saved_in(job.output)] == [("Old", {OURS: 3})]

    (job.output / "bench.json").write_text("[1, 2]")
    with pytest.raises(tw.Error, match="cannot be read as a benchmark's results"):
        run(job, entries(tmp_path, A))
    assert (job.output / "bench.json").read_text() == "[1, 2]"


@pytest.mark.parametrize(
    "row",
    [
        "attention dtype=bfloat16 heads_q=2 seq_q=1 seq_k=300 head_dim=64 lse=true kv_end=true",
        "grouped_matmul tokens=4 top_k=2 experts=4 n=64 k=64 form=moe",
    ],
)
def test_a_row_of_two_results_or_two_problems_can_be_replayed(row):
    device = get_device(0)
    with device.current():
        stream, rotation = (
            Stream(),
            Rotation(workload.parse_row(row).row.call(), device, Effort(most_calls=2)),
        )
        graph = rotation.capture(stream)
        for _ in range(2):
            rotation.rehearse(stream, graph)
            assert rotation.case.judge() < 0.01


def test_a_named_variant_is_the_one_that_runs(tmp_path):
    _, second = honest_kernels(2)
    rows = [*entries(tmp_path, A), workload.parse_row("add m=8 n=8")]
    (row,) = run(job_for(tmp_path), rows, variants=[second.name]).rows
    assert row.variant == row.kernels[0] == second.name and row.speed == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "gemm"], "--op is 'gemm', and the workload has rows only of matmul, "),
        (["--variant", "matmul"], "has no variant 'matmul'"),
        (["--device", "99"], "device=99 does not exist"),
        (["--effort", "1", "1"], "--effort is 1 1; it needs 2 rounds"),
        (["--row", "matmul m=1 n=1"], "k is missing"),
        (["--row", "matmul m=1 n=1 k=1 colour=red"], "each word after the op must be column=value"),
        (["--row", "matmul m=1 n=1 k=1 k=2"], "each word after the op must be column=value"),
        (["nowhere.csv"], "nowhere.csv: No such file"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(tmp_path, arguments, message):
    command = [sys.executable, "-m", "tilewright", "bench", *arguments]
    child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert child.returncode == 1 and message in child.stderr and not any(tmp_path.iterdir())


def test_make_bench_shows_no_emulated_time(tmp_path, emulator):
    entries(tmp_path, A)
    command = [sys.executable, "-m", "benchmarks.versus", "--workload", "w.csv", "--output", "out"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    for text in (printed, (tmp_path / "out/bench.txt").read_text()):
        assert "matmul m=64 n=64 k=64: right" in text and "times are not speeds" in text
    assert [(row.checked, row.median_us) for row in saved_in(tmp_path / "out")] == [(True, {})]


def test_the_rates_and_a_users_name_reach_the_table_and_the_plot_as_they_are():
    name = "<b>@you</b> | `x` #1 \uffff"
    median_us = {OURS: 190.0, OURS_WITHOUT_PDL: 200.0, "peer": 220.0}
    row = Comparison(name, "matmul", "m=1", flops=1e11, nbytes=1e8, roofline_us=100, median_us=median_us)
    results = Results("A GPU", 1, rows=[row])
    cells = (
        r"`` <b>@you</b> \| `x` #1   `` | `matmul m=1` | 190.0 | 200.0 | 500.0 | 500 | 50% | 220.0 | 1.10x"
    )
    assert f"| {cells} | peer |" in report.markdown(results).splitlines()
    picture = ElementTree.fromstring(report.chart(results))
    assert name.replace("\uffff", " ") in [text.text for text in picture.iterfind(".//{*}text")]


def test_autotuning_keeps_the_fastest_that_builds_and_stops_in_time(monkeypatch):
    closed = []

    def candidate(microseconds):
        graph = SimpleNamespace(replay=microseconds, close=lambda: closed.append(microseconds))
        return lambda rotation, stream: graph

    candidates = [stand_ins.absent, *map(candidate, (5, 3, 4))]
    stream = SimpleNamespace(microseconds=lambda replay: replay)
    assert rivals.fastest_of(candidates, None, stream).replay == 3 and sorted(closed) == [4, 5]
    monkeypatch.setattr(rivals, "AUTOTUNING_SECONDS", -1)
    assert rivals.fastest_of(candidates, None, stream).replay == 5
    with pytest.raises(ImportError, match="not installed"):
        rivals.fastest_of(candidates[:1], None, stream)


def test_the_bar_is_drawn_on_a_terminal(monkeypatch):
    reader, writer = pty.openpty()
    with os.fdopen(writer, "w") as terminal, os.fdopen(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        with progress.Progress(4) as bar:
            bar.say("a row", finished=1)
        terminal.write("\n")
        terminal.flush()
        assert re.search(rb"\[#{6}\.{18}\] 1/4, \d+ s left", screen.readline())


@pytest.mark.filterwarnings("error")
def test_the_built_in_rows_are_of_every_op_and_have_kernels_everywhere():
    rows = workload.read([BUILT_IN])
    assert len(rows) == 63 and {entry.op for entry in rows} == registry.workload_samples().keys()
    for arch in ARCHS.values():
        fitting = (entry for entry in rows if entry.op != "scaled_matmul" or arch.capability >= (8, 9))
        assert all(make_plan(entry.row.call(), tuning_target(arch)).launches for entry in fitting)


@pytest.mark.parametrize(
    ("row", "microseconds"),
    [
        (MatmulRow(m=4096, n=4096, k=4096), 2 * 4096**3 / 989.4e6),
        (MatmulRow(m=4096, n=4096, k=4096, dtype=FLOAT32, precision="tf32"), 2 * 4096**3 / 494.7e6),
        (MatmulRow(m=4096, n=4096, k=4096, weights="fp8", precision="fp8"), 2 * 4096**3 / 1978.8e6),
        (MatmulRow(m=1, n=8192, k=8192), 2 * 8192**2 / 3.35e6),
    ],
)
def test_the_roofline_follows_the_vendors_peaks(row, microseconds):
    assert roofline_microseconds(row.call(), GPUS["h100"]) == pytest.approx(microseconds, rel=0.01)


@pytest.mark.parametrize(
    "row",
    ["rope tokens=3 heads_q=2 heads_kv=1 head_dim=16 page_size=2", "topk_routing tokens=3 experts=8 top_k=2"],
)
def test_a_graph_of_many_laps_leaves_every_output_as_one_call_does(row):
    device = get_device(0)
    with device.current(), mock.patch("tilewright.measure.timing.L2_LAPS", 1e-5):
        rotation, stream = (
            Rotation(workload.parse_row(row).row.call(), device, Effort(most_calls=24)),
            Stream(),
        )
        assert len(rotation.distinct) < len(rotation.calls) <= 24
        for graph in [rotation.capture(stream)] * 2:
            rotation.rehearse(stream, graph)
            assert rotation.case.judge() < 0.01


def test_torchs_peers_compute_what_we_do():
    child = subprocess.run(
        [TORCH_PYTHON, "-m", "tests.measure.bench.torch_peers"], cwd=ROOT, capture_output=True, text=True
    )
    assert (child.returncode, child.stdout) == (0, "48 rows\n"), child.stderr


@pytest.mark.parametrize(
    ("which", "count"), [("two", 2), pytest.param("all", 6, marks=pytest.mark.exhaustive)]
)
def test_the_triton_peer_multiplies(emulator, which, count):
    environment = triton_environment(gpus="h100:4", checks="lenient")
    command = [TRITON_PYTHON, "-m", "tests.measure.bench.triton_peer", which]
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (child.returncode, child.stdout.split()) == (0, ["exact"] * count), child.stderr
