"""WORKLOAD="default my.csv": a tuned wheel is never worse, and a row may stand for a range."""

from pathlib import Path

import pytest

from generator import WORKLOADS, commandline
from generator.inputs import configs
from generator.select import shipping, tuner
from tilewright.hardware import ARCHS
from tilewright.measure import workload


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        ("", [WORKLOADS]),
        ("default", [WORKLOADS]),
        ("a.csv", ["a.csv"]),
        ("default a.csv b", [WORKLOADS, "a.csv", "b"]),
        ("a.csv default b default", [WORKLOADS, "a.csv", "b"]),
        ("default my rows.csv", [WORKLOADS, "my rows.csv"]),
        ("default.csv ./default", ["default.csv", "default"]),
        ("our default rows.csv", ["our default rows.csv"]),
    ],
)
def test_the_word_default(text, paths):
    for name in ("my rows.csv", "our default rows.csv"):
        Path(name).touch()
    assert commandline.workload_paths(text) == list(map(Path, paths))


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir])
def test_a_file_or_folder_called_default_keeps_the_name(make):
    make(Path("default"))
    assert commandline.workload_paths("default") == [Path("default")]
    assert commandline.workload_paths("default a.csv") == [Path("default"), Path("a.csv")]


def times(shipment, entries):
    return [pick.microseconds for pick in shipment.picks if pick.entry in entries]


@pytest.mark.parametrize(
    "arch", [name if name == "sm_90a" else pytest.param(name, marks=pytest.mark.exhaustive) for name in ARCHS]
)
def test_neither_the_default_nor_the_own_rows_lose(arch, monkeypatch):
    # So that the own rows are thinned, and would thin the default's if the two were tuned as one.
    monkeypatch.setattr(tuner, "MOST_PROBLEMS", 20)
    rows = [f"matmul,{m},{n},1792,,,,," for m in range(24, 1200, 70) for n in (896, 9728)]
    rows += [f"conv2d,,,,{side},{side},64,{filters},3" for side, filters in ((200, 32), (7, 2048))]
    Path("my.csv").write_text("\n".join(["op,m,n,k,height,width,in_channels,out_channels,filter", *rows]))
    Path("my.toml").write_text("[[config]]\nstages = 3\n")
    requests = configs.read(Path("my.toml"))
    default, alone, both = (
        shipping.decide(ARCHS[arch], commandline.entries_of(text), requests=requests)
        for text in ("", "my.csv", "default my.csv")
    )
    # A call gets the least modelled time among the shipped, so no shape at all can be slower.
    assert set(default.kernels) < set(both.kernels) <= {*default.kernels, *alone.kernels}
    assert not set(default.kernels) <= set(alone.kernels)
    own = workload.read([Path("my.csv")])
    pairs = list(zip(times(both, own), times(alone, own), strict=True))
    assert len(pairs) == len(rows) and all(beside <= by_itself for beside, by_itself in pairs)


def test_a_range_of_lengths_is_tuned_as_its_halves_are():
    header, row = "op,dtype,batch,heads_q,seq_q,head_dim,seq_k,seq_k_from\n", "attention,bf16,4,32,128,128"
    files = {
        "range.csv": f"{row},1000,60",
        "each.csv": "\n".join(f"{row},{keys}," for keys in (1000, 500, 250, 125, 62, 60)),
        "longest.csv": f"{row},1000,",
    }
    for name, text in files.items():
        Path(name).write_text(header + text)
    ranged, each, longest = (
        shipping.decide(ARCHS["sm_90a"], workload.read([Path(name)])).selections["attention"]
        for name in files
    )
    assert ranged == each != longest
