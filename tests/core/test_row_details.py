"""The columns for a call's details, in files that have columns of their own by those or similar names."""

import pytest

from tilewright.__main__ import main
from tilewright.measure import workload


@pytest.fixture
def read(tmp_path):
    def read(column, *cells):
        lines = [f"op,m,n,k,{column}", *(f"matmul,8,16,32,{cell}" for cell in cells)]
        (tmp_path / "my.csv").write_text("\n".join(lines))
        return [
            str(entry.row).removeprefix("m=8 n=16 k=32") for entry in workload.read([tmp_path / "my.csv"])
        ]

    return read


def test_details_are_read_as_people_write_them(read):
    assert read("Bias", "TRUE", "no", "") == [" bias=True", "", ""]
    assert read("activation", "ReLU", "None", "") == [" activation=relu", "", ""]
    assert read("dtype,Out dtype", ",torch.float32") == [" out_dtype=float32"]


@pytest.mark.parametrize(
    ("column", "ours", "theirs"),
    [
        ("bias", "1", "0.5"),
        ("activation", "relu", "SwiGLU"),
        ("out_dtype", "fp32", "int8"),
        ("shared", "a", "yes"),
    ],
)
def test_a_column_of_other_text_is_ignored_whole_and_named(read, capsys, column, ours, theirs):
    assert read(f"dtype,{column}", f",{ours}", f",{theirs}", f",{theirs}") == [""] * 3
    (said,) = capsys.readouterr().err.splitlines()
    assert f"my.csv:3: {column} is {theirs!r}" in said


@pytest.mark.parametrize("column", ["has_bias", "activations", "act", "shard", "bias_term"])
def test_a_column_with_a_similar_name_is_no_misspelling(read, column):
    assert read(column, "x") == [""]


def explain(row):
    return main(["explain", *row.split(), "--gpu", "h100"])


def test_explain_takes_details_and_refuses_a_wrong_one(capsys):
    assert explain("grouped_matmul tokens=8 experts=4 n=64 k=32 form=moe") == 0
    assert capsys.readouterr().out.count("because it is") == 2
    assert explain("matmul m=8 n=16 k=32 activation=gleu") == 1
    assert "activation is 'gleu'" in capsys.readouterr().err
