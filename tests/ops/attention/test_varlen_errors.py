"""What tw.varlen_attention refuses."""

import pytest

import tilewright as tw
from tilewright.core.layout import Layout
from tilewright.dtypes import as_dtype
from tilewright.ops.attention.varlen import VARLEN_ATTENTION


def array(*shape, dtype="float16"):
    return Layout.dense(as_dtype(dtype), shape)


def indices(*shape):
    return array(*shape, dtype="int32")


POOL, FP8 = (5, 16, 2, 64), "float8_e4m3fn"
PAGED = {
    "q": array(7, 4, 64),
    "k": array(*POOL),
    "v": array(*POOL),
    "cu_seqlens_q": indices(4),
    "seqlens_k": indices(3),
    "page_table": indices(3, 2),
}
PACKED = {"k": array(9, 2, 64), "v": array(9, 2, 64), "seqlens_k": None, "page_table": None}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"seqlens_k": None}, "the call has page_table"),
        ({"cu_seqlens_k": indices(4)}, "has cu_seqlens_k and seqlens_k and page_table"),
        (PACKED, "none of them"),
        (PACKED | {"cu_seqlens_k": indices(3)}, r"cu_seqlens_k is \(3,\); it must be \(4,\)"),
        ({"q": array(1, 7, 4, 64)}, r"q is .*must be \[T, H, D\]"),
        ({"k": array(9, 2, 64)}, r"must be \[P, page_size, Hk, D\]"),
        ({"k": array(5, 0, 2, 64)}, "page_size at least 1"),
        ({"v": array(5, 8, 2, 64)}, "only their head sizes may differ"),
        ({"q": array(7, 4, 32)}, "head sizes must be equal"),
        ({"q": array(7, 3, 64)}, "a multiple of k's"),
        ({"k": array(*POOL, dtype=FP8)}, "k is float8_e4m3fn and v is float16"),
        ({"q": array(7, 4, 64, dtype="bfloat16")}, "q is bfloat16 and k is float16"),
        ({"q": array(7, 4, 64, dtype=FP8)}, "q is float8_e4m3fn; it must be one of"),
        ({"k": array(*POOL, dtype="float8_e5m2")}, "k is float8_e5m2"),
        ({"cu_seqlens_q": indices(0)}, r"must be \[B \+ 1\]"),
        ({"cu_seqlens_q": array(4, dtype="int64")}, "cu_seqlens_q is int64; it must be int32"),
        ({"seqlens_k": indices(4)}, "one value for each sequence"),
        ({"page_table": indices(2, 2)}, "a row for each sequence"),
        ({"sinks": array(2)}, "for each head of q"),
        ({"k_scale": array(4, dtype="float32")}, "one for each KV head"),
        ({"v_scale": array(1)}, "v_scale is float16"),
        ({"causal": "top_left"}, "aligned bottom-right"),
        ({"window": 8}, "needs a causal mask"),
        ({"window": (-1, 0)}, "None for no limit"),
        ({"softcap": 0.0}, "softcap must be"),
        ({"out": array(7, 4, 32)}, "out is float16"),
        ({"k": array(1 << 29, 1, 2, 64)}, r"under 2\^29"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_argument_and_the_rule(changes, message):
    with pytest.raises(tw.Error, match=message):
        VARLEN_ATTENTION.describe(**PAGED | changes).lower()
