"""make bench. torch cannot use the emulator: its peers are checked on the CPU, and the run has stand-ins."""

import json
import subprocess
from xml.etree import ElementTree

import pytest

from emulator.environments import TORCH_PYTHON, TRITON_PYTHON, triton_environment
from tests.measure.bench import stand_ins
from tests.support.paths import ROOT
from tilewright.dtypes import FLOAT32
from tilewright.hardware import GPUS
from tilewright.measure import workload
from tilewright.measure.bench.campaign import run
from tilewright.measure.bench.results import OURS, roofline_microseconds
from tilewright.measure.bench.worker import Job
from tilewright.measure.timing import Effort
from tilewright.ops.matmul.samples import MatmulRow


def entries(folder, *rows):
    (folder / "w.csv").write_text("\n".join(["name,op,m,n,k", *rows]))
    return workload.read([folder / "w.csv"])


def test_compares_with_the_fastest_peer_that_is_right(tmp_path, capsys):
    rows = entries(tmp_path, "a,matmul,64,64,64", "b,matmul,32,64,64", "again,matmul,32,64,64")
    job = Job(tmp_path / "bench", Effort(3, 1), stand_ins.rivals_for, stand_ins.clock)
    run(job, rows)

    found = json.loads((job.output / "bench.json").read_text())
    speeds = {row["name"]: row["speed"] for row in found["rows"]}
    assert speeds == {"a": 2.0, "b": 0.8}
    assert found["ratios"]["matmul"]["geometric_mean"] == pytest.approx(1.6**0.5)
    assert found["ratios"]["matmul"]["worst_row"] == "m=32 n=64 k=64"
    for row in found["rows"]:
        assert OURS in row["median_us"] and row["kernels"]
        assert "unwritten" in row["declined"]["idle"] and row["declined"]["absent"] == "not installed"
    table = (job.output / "bench.txt").read_text()
    assert "misses the goal" in table and found["gpu"] in table
    assert table.splitlines()[1] in capsys.readouterr().out
    plotted = [
        title.text for title in ElementTree.parse(job.output / "bench.svg").iterfind(".//{*}circle/{*}title")
    ]
    assert sorted(plotted) == ["m=32 n=64 k=64: 0.80x", "m=64 n=64 k=64: 2.00x"]


def test_a_row_that_kills_the_worker_or_does_not_fit_fails_alone(tmp_path):
    rows = entries(tmp_path, "fatal,matmul,8,64,64", "a,matmul,64,64,64", "huge,matmul,1048576,64,1048576")
    results = run(Job(tmp_path, Effort(2, 1), stand_ins.rivals_for, stand_ins.clock), rows)
    failures = {row.name: row.failure for row in results.rows}
    assert failures["a"] is None and "status -9" in failures["fatal"] and "OUT_OF_MEMORY" in failures["huge"]


@pytest.mark.parametrize(
    ("row", "microseconds"),
    [
        (MatmulRow(m=4096, n=4096, k=4096), 2 * 4096**3 / 989.4e6),
        (MatmulRow(m=4096, n=4096, k=4096, dtype=FLOAT32, precision="tf32"), 2 * 4096**3 / 494.7e6),
        (MatmulRow(m=1, n=8192, k=8192), 2 * 8192**2 / 3.35e6),
    ],
)
def test_the_roofline_follows_the_vendors_peaks(row, microseconds):
    assert roofline_microseconds(row.call(), GPUS["h100"]) == pytest.approx(microseconds, rel=0.01)


def test_torchs_peers_compute_what_we_do():
    child = subprocess.run(
        [TORCH_PYTHON, "-m", "tests.measure.bench.torch_peers"], cwd=ROOT, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    assert {"cuBLAS", "cuDNN", "torch._scaled_mm", "SDPA flash"} <= set(child.stdout.splitlines())


def test_the_triton_peer_multiplies(emulator):
    environment = triton_environment(gpus="h100:4", checks="lenient")
    command = [TRITON_PYTHON, "-m", "tests.measure.bench.triton_peer"]
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (child.returncode, child.stdout.split()) == (0, ["exact"] * 2), child.stderr
