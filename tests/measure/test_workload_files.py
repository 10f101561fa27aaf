"""Workload files as people save them give what a clean one does; anything else names file, line and cause."""

import random
import re

import pytest

from generator import WORKLOADS
from tilewright.cli._rows import BUILT_IN
from tilewright.dtypes import FLOAT16
from tilewright.errors import Error
from tilewright.measure import workload
from tilewright.ops.matmul.samples import MatmulRow

CLEAN = """\
name,op,dtype,layout,m,n,k
décode qkv,matmul,bfloat16,nt,16,4096,12288
prefill,matmul,float16,nn,512,768,64
"""
ROWS = [
    ("décode qkv", MatmulRow(m=16, n=4096, k=12288)),
    ("prefill", MatmulRow(dtype=FLOAT16, layout="nn", m=512, n=768, k=64)),
]
LINES = CLEAN.splitlines()


def read(folder, content):
    (folder / "w.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return workload.read([folder / "w.csv"])


def each_line(change):
    return "\n".join(change(line.split(",")) for line in LINES)


SAVED = {
    "clean": CLEAN,
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " ,\xa0"),
    "all quoted": each_line(lambda cells: ",".join(f'"{cell}"' for cell in cells)),
    "upper case": each_line(lambda cells: ",".join([cells[0], *map(str.upper, cells[1:])])),
    "columns reversed": each_line(lambda cells: ",".join(reversed(cells))),
    "a column of notes": each_line(lambda cells: ",".join([*cells, "comment", ""])),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "titles": "Our shapes, 2026\n,,,\n" + CLEAN,
    "a title with quotes": '"Big" models; 7" tablet\n"never closed\n' + CLEAN,
    "a comment": CLEAN + "# that is all\n",
    "a row commented out": CLEAN + "#b,matmul,float16,nt,99,512,512\n",
    "a comment with commas": CLEAN.replace("prefill", "# prefill, for later\nprefill"),
    "a comment with quotes": CLEAN.replace("prefill", ' # for later,"7\nprefill'),
    "a comment through a spreadsheet": CLEAN + '"# prefill, for later",,,,,,\n',
    "an old header commented out": "#op,k,n,m\n" + CLEAN,
    "NumPy's header": "# " + each_line(lambda cells: ",".join(["7", *cells])),
    "two files joined": "\n".join([*LINES[:2], "\ufeff" + LINES[0], LINES[2]]),
    "short dtypes": CLEAN.replace("bfloat16", "bf16").replace("float16", "FP16"),
    "torch's dtypes": CLEAN.replace("bfloat16", "torch.bfloat16").replace(",float16", ",torch.half"),
    "thousands": CLEAN.replace("4096", '"4,096"').replace("12288", "12 288"),
    "thousands abroad": CLEAN.replace(",", ";").replace("4096", "4.096").replace("12288", "12288,00"),
    "pandas's floats": CLEAN.replace("4096", "4096.0"),
}


@pytest.mark.parametrize("way", SAVED)
def test_is_read_however_it_was_saved(tmp_path, way):
    assert [(entry.name, entry.row) for entry in read(tmp_path, SAVED[way])] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "1: there is no header with an `op` column"),
        (b"PK\x03\x04\0\0", "1: this is not a text file"),
        (LINES[0], "1: there are no rows under the header"),
        (CLEAN.replace("layout", "M"), "1: the column m appears twice"),
        (CLEAN.replace("dtype", "dtpye"), "2: matmul has no column 'dtpye'; did you mean 'dtype'?"),
        (CLEAN.replace("4096", "4,096"), "2: the row has 8 cells and the header 7; put quotes"),
        ("op,m,n,k,note\nmatmul,4,096,8,8", "2: n is '096'; put quotes"),
        (CLEAN.replace("4096", "4.000"), "2: n is '4.000', which could be 4 or 4000"),
        (CLEAN.replace("12288", "1.23E+04"), "2: k is '1.23E+04'; it must be a whole number"),
        (CLEAN.replace("512", "-512"), "3: m is '-512'"),
        (CLEAN.replace("512", "0"), "3: m is '0'"),
        (CLEAN.replace("512", "5.5"), "3: m is '5.5'"),
        (CLEAN.replace("512", ""), "3: m is missing"),
        (
            CLEAN.replace("512", "9" * 12),
            "3: a would be float16 (1, 999999999999, 64); an array holds at most",
        ),
        (CLEAN.replace(",nn", ",row"), "3: layout is 'row'; it must be one of nt, nn"),
        (CLEAN.replace(",float16", ",float"), "3: dtype is 'float'"),
        (CLEAN.replace(",float16", ",int8"), "3: a is int8"),
        (CLEAN.replace("prefill,matmul", "prefill,gemm"), "3: op is 'gemm'; it must be one of"),
        (CLEAN.replace("prefill", '"prefill'), "3: a quote is misplaced or never closed"),
        ("title\r\n\r\n" + CLEAN.replace("prefill", '"two\nlines"') + "x,matmul", "7: m, n, k are missing"),
        ("m,n,k,op\n8,8,8,matmul\n#DIV/0!,8,8,matmul", "3: m is '#DIV/0!'"),
    ],
    ids=range(21),
)
def test_anything_else_names_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(Error, match=re.escape(f"w.csv:{message}")):
        read(tmp_path, content)


def test_refuses_rows_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "MAX_ROWS", 3)
    assert len(read(tmp_path, CLEAN + LINES[1])) == 3
    with pytest.raises(Error, match=r"w\.csv:5: a workload holds at most 3 rows"):
        read(tmp_path, CLEAN + LINES[1] + "\n" + LINES[1])


def test_a_missing_file_and_an_empty_folder_are_named(tmp_path):
    with pytest.raises(Error, match=r"no\.csv: No such file"):
        workload.read([tmp_path / "no.csv"])
    with pytest.raises(Error, match=r"there is no \.csv file in this folder"):
        workload.read([tmp_path])


def test_damaged_files_are_read_or_refused_and_never_crash(tmp_path):
    chance, refused = random.Random(0), 0
    for _ in range(500):
        content = bytearray(CLEAN.encode())
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(content))
            content[at : at + chance.randint(0, 2)] = chance.choice(
                [*(bytes([c]) for c in b'",;\t\n\r\xff.#0 '), b""]
            )
        try:
            assert all(entry.problems for entry in read(tmp_path, bytes(content)))
        except Error as error:
            assert re.search(r"w\.csv:\d+: ", str(error))
            refused += 1
    assert 100 < refused < 490


def test_a_name_in_quotes_may_hold_what_looks_like_a_comment(tmp_path):
    entries = read(tmp_path, 'name,op,m,n,k\n"#1",matmul,8,8,8\n"two\n#2",matmul,8,8,8\n')
    assert [entry.name for entry in entries] == ["#1", "two #2"]


def test_columns_that_an_op_ignores_are_named_once(tmp_path, capsys):
    header = "op,dtype,heads_q,kv_heads,num_key_value_heads,bs,seq_q,seq_k,head_dim,m,n,notes,unused\n"
    read(tmp_path, header + 2 * "attention,bf16,32,8,8,4,1,99,64,,,mine,\n" + "add,,,,,,,,,8,8,mine,\n")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "attention ignores kv_heads, num_key_value_heads, bs; its columns are" in warning
    assert "heads_kv" in warning


def test_our_own_workloads_have_no_column_to_ignore(capsys):
    assert workload.read([WORKLOADS, BUILT_IN]) and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "row",
    [
        "add m=1000000000 n=1000000000",
        "matmul m=1000000000 n=1000000000 k=1",
        "matmul batch=1000000000000 m=8 n=8 k=8",
        "scaled_matmul m=1000000000 n=8 k=1000000000",
        "attention dtype=bf16 batch=1000000000 heads_q=1000000000 seq_q=1 seq_k=1 head_dim=64",
        "grouped_matmul tokens=1 experts=1000000000 n=4096 k=4096",
        "conv2d height=1000000000 width=1000000000 in_channels=8 out_channels=8 filter=3",
    ],
)
def test_a_row_that_no_gpu_could_hold_is_refused(row):
    with pytest.raises(Error, match="an array holds at most 16 TiB"):
        workload.parse_row(row)


def test_a_row_in_words_is_the_row_in_a_file():
    assert workload.parse_row("matmul dtype=fp16 layout=nn m=512 n=768 k=64").row == ROWS[1][1]


def test_a_column_of_the_users_own_that_shares_a_details_name_is_ignored_whole(tmp_path, capsys):
    entries = read(tmp_path, "op,m,n,k,bias\nmatmul,8,8,8,true\nmatmul,8,8,8,per channel\n")
    assert [entry.row for entry in entries] == [MatmulRow(m=8, n=8, k=8)] * 2
    assert re.fullmatch(r"warning: .*w\.csv:3: .* the column bias is ignored\n", capsys.readouterr().err)
