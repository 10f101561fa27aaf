"""What tw.attention refuses, and what its problems say of themselves. Nothing here is launched."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.ops.attention.plain_attention import visible
from tilewright.core.layout import Layout
from tilewright.dtypes import FLOAT16
from tilewright.ops.attention import ATTENTION
from tilewright.ops.attention.row import AttentionRow


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"k": zeros(2, 4, 5, 64), "v": zeros(2, 4, 5, 64)}, "6 heads and k has 4"),
        ({"k": zeros(2, 0, 5, 64), "v": zeros(2, 0, 5, 64)}, "6 heads and k has 0"),
        ({"causal": True}, "2 queries and 5 keys.*bottom_right.*FlashAttention.*top_left.*torch"),
        ({"causal": "lower"}, "causal must be"),
        ({"causal": zeros(2, 5, dtype=bool)}, "causal must be"),
        ({"window": 3}, "needs a causal mask"),
        *(
            ({"window": window, "causal": "top_left"}, "positive integer")
            for window in (0, 2.5, True, (-1, 0), (1, 2, 3), (1.5, None))
        ),
        *(({"scale": scale}, "scale must be") for scale in (float("nan"), float("inf"), "1", 10**400)),
        *(({"softcap": cap}, "softcap must be") for cap in (0, -1, float("inf"), float("nan"), True, "50")),
        ({"return_lse": "yes"}, "return_lse must be"),
        ({"q": zeros(64)}, r"q is \(64,\)"),
        ({"q": zeros(2, 6, 2, 32)}, "head sizes must be equal"),
        ({"q": zeros(3, 6, 2, 64)}, "batches of q and k"),
        ({"v": zeros(2, 2, 6, 64)}, "heads and lengths must be equal"),
        ({"v": zeros(2, 2, 5, 0)}, "D at least 1"),
        ({"v": zeros(2, 2, 5, 64, dtype="float32")}, "q is float16 and v is float32"),
        ({"sinks": zeros(2)}, r"sinks is \(2,\); it must be \(6,\)"),
        ({"kv_end": zeros(2, dtype="int64")}, "kv_end is int64; it must be int32"),
        ({"kv_start": zeros(3, dtype="int32")}, r"kv_start is \(3,\); it must be \(2,\)"),
        ({"out": zeros(2, 6, 5, 64)}, "out is"),
    ],
)
def test_an_error_names_the_argument_and_the_rule(changes, message):
    arguments = {"q": zeros(2, 6, 2, 64), "k": zeros(2, 2, 5, 64), "v": zeros(2, 2, 5, 64)}
    with pytest.raises(tw.ShapeError, match=message):
        tw.attention(**arguments | changes)


def test_other_dtypes_and_endless_sequences_are_unsupported():
    with pytest.raises(tw.UnsupportedError, match="q is float64"):
        tw.attention(*zeros(3, 4, 64, dtype="float64"))
    endless = Layout.dense(FLOAT16, (1 << 29, 8))
    with pytest.raises(tw.UnsupportedError, match="under 2\\^29"):
        ATTENTION.describe(endless, endless, endless).lower()


def test_out_may_not_be_an_operand():
    q = tw.zeros((4, 64), "float16")
    with pytest.raises(tw.ShapeError, match="out overlaps q"):
        tw.attention(q, q, q, out=q, return_lse=True)


def test_flops_count_the_scores_that_the_mask_leaves():
    masks = [(False, None), *itertools.product(("top_left", "bottom_right"), (None, 1, 3, 8))]
    masks += [(False, window) for window in ((0, 0), (2, 1), (None, 2), (3, None))]
    for seq_q, seq_k, (causal, window) in itertools.product((1, 4, 9), (0, 4, 11), masks):
        q, kv = (Layout.dense(FLOAT16, (3, length, 8)) for length in (seq_q, seq_k))
        (problem,) = ATTENTION.describe(q, kv, kv, causal=causal, window=window).lower().problems
        assert problem.flops == 3 * 4 * 8 * visible(seq_q, seq_k, causal, window).sum()


def test_a_row_reads_true_and_false_as_spreadsheets_write_them():
    cells = {"dtype": "bf16", "heads_q": "2", "seq_q": "1", "seq_k": "9", "head_dim": "64"}
    row = AttentionRow.parse(cells | {"causal": "TRUE", "sinks": "0", "window": ""})
    assert (row.causal, row.sinks, row.window) == (True, False, None)
    with pytest.raises(tw.ShapeError, match="causal is 'maybe'; it must be true or false"):
        AttentionRow.parse(cells | {"causal": "maybe"})
