"""What `make generate` prints. tests/gpu_check/test_end_to_end.py reads the report of a real build."""

import re

import pytest

from generator import WORKLOADS
from generator.reports import summary
from generator.select import shipping
from tilewright import registry
from tilewright.hardware import ARCHS
from tilewright.measure import workload
from tilewright.runtime import library
from tilewright.runtime.measurements import Key, Measurements, Result

SM90 = ARCHS["sm_90a"]


@pytest.mark.exhaustive
def test_six_architectures_fit_one_screen_and_its_counts_are_what_ships():
    shipped, entries = library.shipped(), workload.read([WORKLOADS])
    lines = "\n".join(
        summary.summarise([shipping.decide(arch, entries) for arch in shipped.archs])
    ).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 110
    (totals,) = (line.split()[2:] for line in lines if line.startswith("all kernels"))
    assert totals == [str(len(shipped.variants(arch))) for arch in shipped.archs]
    means = [float(mean) for mean in re.findall(r"\(([\d.]+)x\)", " ".join(lines))]
    assert means and all(1 <= mean < 2 for mean in means)


def test_failures_stale_timings_and_skipped_rows_stay_visible(tmp_path, monkeypatch):
    only_matmul = {"matmul": registry.spaces()["matmul"]}
    monkeypatch.setattr(registry, "spaces", lambda: only_matmul)
    (tmp_path / "mine.csv").write_text("op,m,n,k\nmatmul,256,7168,4096\n" + "scaled_matmul,8,8,7\n" * 7)
    entries = workload.read([tmp_path / "mine.csv"])
    (pick,) = shipping.decide(SM90, entries).picks
    results = {
        Key("one", pick.kernel.name, "0" * 12): Result(outcome="hung"),
        Key("another", pick.kernel.name, "source:" + "0" * 12): Result(5, 0),
    }
    text = "\n".join(
        summary.summarise([shipping.decide(SM90, entries, [Measurements("A GPU", (9, 0), results)])])
    )
    assert (
        f"warning: dropped 1 variant(s) that failed on a GPU\n  {pick.kernel.name}: hung on one (A GPU)"
        in text
    )
    assert "warning: 1 timings from A GPU are of other code" in text
    assert re.search(r"warning: skipped 7 row.*\n  .*mine.csv:3", text) and "and 2 more" in text
