"""What `export` makes of a workload's names and options."""

import re

import pytest

from tests.cli.export.exporting import CC, export, run
from tilewright.cli._functions import identifier

H100 = ("--gpu", "h100")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Llama-3.1-8B  decode qkv", "llama_3_1_8b_decode_qkv"),
        ("__Größe__", "gro_u00df_e"),
        ("门", "u95e8"),
        ("ＱＫＶ²", "qkv2"),
        ("*/ int", "int"),
        ("a" * 63 + " b", "a" * 63),
    ],
)
def test_a_name_becomes_an_identifier(name, expected):
    assert identifier(name) == expected


def test_names_stay_text_and_never_collide(tmp_path, capsys):
    names = [
        "a-b",
        "A b",
        "a b workspace",
        "load",
        "?!",
        "*/ x /*",
        "end\\",
        "end ??/",
        '"x\n#error y"',
        "{0}~%s",
    ]
    rows = "".join(f"{name},add,4,8\n" for name in [*names, "a\u2028\u202eb c", "call"])
    assert export(f"name,op,m,n\n{rows},add,2,8\n", tmp_path, *H100, "--name", '../"9 my"') == 0
    run(*CC, "-pedantic", "-c", "tw_9_my.c", cwd=tmp_path)
    header = (tmp_path / "tw_9_my.h").read_bytes().decode("ascii")
    assert re.findall(r"tw_9_my_(\w+)_workspace\(int64_t tokens, size_t", header) == [
        *("a_b", "a_b_2", "a_b_workspace_2", "load_2", "add", "x", "end", "end_2", "x_error_y", "0_s"),
        *("a_b_c", "call"),
    ]
    warned = capsys.readouterr().err
    assert "my.csv:3: tw_9_my_a_b is taken, so this is tw_9_my_a_b_2" in warned
    assert "1 row(s) have no name, and are left out" in warned


def test_rows_that_differ_in_tokens_alone_make_one_function(tmp_path, capsys):
    assert export("name,op,m,n\nsum,add,2,8\nsum,add,9,8\nsum,add,4,8\nsum,add,3,16", tmp_path, *H100) == 0
    found = re.findall(r"(\w+)\(a, b, out\): up to (\d+) tokens", capsys.readouterr().out)
    assert found == [("tw_my_sum", "9"), ("tw_my_sum_2", "3")]


def test_the_same_workload_gives_the_same_files(tmp_path):
    written = []
    for _ in range(2):
        assert export("name,op,m,n\nsum,add,40,8", tmp_path, *H100) == 0
        written.append([path.read_bytes() for path in sorted(tmp_path.iterdir())])
    assert written[0] == written[1] and len(written[0]) == 3


def test_a_size_that_the_row_leaves_open_is_named(tmp_path, capsys):
    header = "name,op,tokens,heads_q,heads_kv,head_dim,page_size\n"
    assert export(header + "turn,rope,20,2,1,64,16", tmp_path, *H100) == 0
    warned = capsys.readouterr().err
    assert "positions is empty, so it is 32" in warned and "pages is empty, so it is 2" in warned


NORM = "name,op,m,n,options\nf,rms_norm,4,64,"
QUANTISED = "name,op,m,n,k,weights,options\nf,matmul,4,16,128,int4,"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("op,m,n\nadd,4,8", H100, "has no row with a name"),
        ("name,op,m,n\nf,add,2000000,8", H100, ":2: it has 2000000 tokens; a function takes at most 1048576"),
        ("name,op,m,n\n" + "f,add,1,8\n" * 1001, H100, "has 1001 named rows; the limit is 1000"),
        ("name,op,m,n,k,activation\nf,matmul,4,8,8,swish", H100, ":2: activation is 'swish'"),
        ("name,op,m,n,dtype\nf,add,4,8,int8", H100, ":2: .*int8"),
        (NORM + "epsilon=1", H100, ":2: options has 'epsilon=1'.* eps, weight_offset, x_stride, out_stride"),
        (NORM + "eps=1 eps=2", H100, "options has 'eps=2'; each word must be name=value, once"),
        (NORM + '"eps=0,5"', H100, "eps is '0,5'; it must be a number"),
        (NORM + "eps=nan", H100, ":2: eps is nan"),
        (
            NORM + "x_stride=63",
            H100,
            "x_stride is '63'; .* from a token's 64 up",
        ),
        (QUANTISED + "weight=int4_32x128_g128_f16", H100, r"the row's weights are int4 \(16, 128\)"),
        (QUANTISED + "weight=awq", H100, "'awq' names no packing"),
        (NORM, ("--gpu", "v100"), "unknown GPU 'v100'"),
        (NORM, (*H100, "--sms", "0"), "--sms is 0; it must be from 2 to 1024"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_input_is_refused_and_nothing_is_written(text, options, message, tmp_path, capsys):
    assert export(text, tmp_path, *options) == 1
    assert re.search(message, capsys.readouterr().err)
    assert [path.name for path in tmp_path.iterdir()] == ["my.csv"]
