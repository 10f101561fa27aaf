"""A recorded row is the very problem that was called, and its details have right answers."""

import random

import pytest

from tilewright import registry
from tilewright.cli._recording import line_for
from tilewright.core.layout import Layout
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT32, INT64
from tilewright.gemm.quantized.samples import packed
from tilewright.hardware import GPUS
from tilewright.measure.case import Case
from tilewright.ops.add import ADD
from tilewright.ops.attention import ATTENTION
from tilewright.ops.attention.varlen import VARLEN_ATTENTION
from tilewright.ops.conv2d import CONV2D
from tilewright.ops.gated_linear import GATED_LINEAR
from tilewright.ops.grouped_matmul import GROUPED_MATMUL
from tilewright.ops.grouped_matmul.moe import MOE
from tilewright.ops.matmul import LINEAR, MATMUL
from tilewright.ops.rms_norm import RMS_NORM
from tilewright.ops.rope import ROPE
from tilewright.ops.scaled_matmul import SCALED_MATMUL
from tilewright.ops.topk_routing import TOPK_ROUTING
from tilewright.runtime import library, selection
from tilewright.runtime.cuda.device import get_device


class Calls:
    """Each method draws a call as a model would make it, without the help of any row."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = self.any(BFLOAT16, FLOAT16)

    def any(self, *choices):
        return self.random.choice(choices)

    def size(self):
        return self.any(8, 77, 200, 768, 1001, 4096)

    def array(self, *shape, dtype=None, order=None):
        return Layout.dense(dtype or self.dtype, shape, order)

    def sliced(self, *shape, dtype=None):
        return self.array(*shape[:-1], shape[-1] // 64 * 64 + 128, dtype=dtype)._replace(shape=shape)

    def epilogue(self, n):
        bias = self.any(None, self.array(n), self.array(n, dtype=FLOAT32))
        return {"bias": bias, "activation": self.any(None, "relu", "gelu", "gelu_tanh", "silu")}

    def linear(self):
        m, n, k, make = self.any(2, 16, 333), self.size(), self.size(), self.any(self.array, self.sliced)
        x = self.any(make(1, k), make(m, k), make(4, m, k), make(4, m + 8, k)._replace(shape=(4, m, k)))
        dtype = self.any(self.dtype, FLOAT32)
        out = self.any(None, self.sliced(*x.shape[:-1], n, dtype=dtype)) if len(x.shape) == 2 else None
        residual = self.any(None, out or self.array(*x.shape[:-1], n, dtype=dtype))
        return LINEAR.describe(x, make(n, k), out_dtype=dtype, residual=residual, out=out, **self.epilogue(n))

    def gated_linear(self):
        m, n, k, make = self.any(2, 16, 333), self.size(), self.any(8, 768), self.any(self.array, self.sliced)
        x = self.any(make(1, k), make(m, k), make(4, m, k), make(4, m + 8, k)._replace(shape=(4, m, k)))
        out = self.any(None, self.sliced(*x.shape[:-1], n)) if len(x.shape) == 2 else None
        activation = self.epilogue(n)["activation"]
        return GATED_LINEAR.describe(x, make(n, k), self.sliced(n, k), activation=activation, out=out)

    def in_fp8(self):
        m, n, k, group_size = (
            self.any(2, 16, 333),
            self.any(256, 768),
            self.any(136, 768),
            self.any(128, 1 << 20),
        )

        def weight(*shape):
            return packed("fp8", group_size, FLOAT32, *shape)

        x, ids, shares = self.array(m, k), self.array(m, 2, dtype=INT32), self.array(m, 2, dtype=FLOAT32)
        return self.any(
            LINEAR.describe(x, weight(n, k), activation="relu", residual=self.array(m, n), precision="fp8"),
            GATED_LINEAR.describe(x, weight(n, k), weight(n, k), precision="fp8"),
            GROUPED_MATMUL.describe(x, weight(4, n, k), ids, precision="fp8"),
            MOE.describe(x, weight(4, n, k), weight(4, k, n // 2), ids, shares, precision="fp8"),
        )

    def matmul(self):
        self.dtype = self.any(self.dtype, FLOAT32)
        m, n, k = self.size(), self.size(), self.size()
        a, b = (self.array(6, *shape, order=self.any(None, (0, 2, 1))) for shape in ((m, k), (k, n)))
        a = self.any(a, self.array(m, k))
        return MATMUL.describe(a, b, precision=self.any("strict", "tf32"), **self.epilogue(n))

    def scaled_matmul(self):
        m, n, k, make = self.any(1, 64, 999), self.size(), self.size(), self.any(self.array, self.sliced)
        a, b = make(m, k, dtype=FLOAT8_E4M3), make(n, k, dtype=FLOAT8_E4M3).permuted((1, 0))
        blocks = (m, -(-k // 128)), (-(-k // 128), -(-n // 128))
        dtype = self.any(FLOAT32, BFLOAT16)
        scales = (self.array(*one, dtype=dtype) for one in self.any(((), ()), ((m, 1), (1, n)), blocks))
        options = {"bias": self.epilogue(n)["bias"], "out_dtype": self.any(self.dtype, FLOAT32)}
        return SCALED_MATMUL.describe(a, b, *scales, **options)

    def attention(self):
        batch, seq_k, order = self.any(1, 3), self.size(), self.any(None, (0, 2, 1, 3))
        dim, dim_v = self.any((64, 64), (128, 128), (192, 128), (512, 512), (20, 20))
        q = self.array(batch, 8, self.any(1, 5, seq_k), dim, order=order)
        k, v = (self.array(batch, 2, seq_k, one, order=order) for one in (dim, dim_v))
        causal = self.any(False, "top_left", "bottom_right")
        bounds = {name: self.any(None, self.array(batch, dtype=INT32)) for name in ("kv_start", "kv_end")}
        window, sinks = self.any(None, 128) if causal else None, self.any(None, self.array(8))
        window, lse = self.any(window, (31, 0), (64, 64), (None, 3)), self.any(False, True)
        return ATTENTION.describe(
            q,
            k,
            v,
            causal=causal,
            window=window,
            softcap=self.any(None, 50.0),
            sinks=sinks,
            return_lse=lse,
            **bounds,
        )

    def varlen_attention(self):
        batch, page_size = self.any(1, 3, 40), self.any(None, 1, 16, 256)
        dims, kv_dtype = self.any((64, 64), (192, 128), (20, 20)), self.any(None, FLOAT8_E4M3)
        starts, rows = self.array(batch + 1, dtype=INT32), (self.size(), *[page_size] * bool(page_size))
        k, v = (self.array(*rows, 2, dim, dtype=kv_dtype) for dim in dims)
        table = {"seqlens_k": self.array(batch, dtype=INT32), "page_table": self.array(batch, 9, dtype=INT32)}
        options = {"causal": self.any(False, True), "window": self.any(None, (127, 0), (8, 8))}
        options |= table if page_size else {"cu_seqlens_k": starts}
        return VARLEN_ATTENTION.describe(
            self.array(self.any(batch, 300), 8, dims[0]), k, v, starts, **options
        )

    def grouped_matmul(self):
        tokens, top_k, n, k = self.any(1, 40, 999), self.any(1, 4), self.size(), self.size()
        weights, bias = (
            self.array(16, n, k, order=self.any(None, (0, 2, 1))),
            self.any(None, self.array(16, n)),
        )
        x, ids = self.array(tokens, k), self.array(tokens, top_k, dtype=INT32)
        x, routing = self.any(
            (x, {"expert_ids": ids}),
            (self.array(tokens, top_k, k), {"expert_ids": ids}),
            (x, {"expert_ids": self.array(tokens, dtype=INT32)}),
            (x, {"offsets": self.array(16, dtype=INT32)}),
        )
        return GROUPED_MATMUL.describe(x, weights, bias=bias, **routing)

    def moe(self):
        tokens, inner, k, order = self.any(1, 40, 999), self.size(), self.size(), self.any(None, (0, 2, 1))
        weights = self.array(16, 2 * inner, k, order=order), self.array(16, k, inner, order=order)
        biases = {"gate_up_bias": self.array(16, 2 * inner), "down_bias": self.array(16, k)}
        gpt_oss = {"activation": "swiglu_oai", "limit": 3, "interleaved": True, **biases}
        options = self.any({}, {"activation": "gelu_tanh"}, gpt_oss)
        return MOE.describe(
            self.array(tokens, k),
            *weights,
            self.array(tokens, 4, dtype=INT32),
            self.array(tokens, 4),
            **options,
        )

    def conv2d(self):
        channels, filters, taps = self.any(3, 20, 64), self.any(24, 128), self.any(1, 2, 3, 7)
        x = self.array(self.any(1, 8), channels, 32, 56, order=self.any(None, (0, 2, 3, 1)))
        weight = self.array(filters, channels, taps, taps, order=self.any(None, (0, 2, 3, 1)))
        geometry = self.any({}, {"padding": "same"}, {"stride": 2, "padding": (1, 0)}, {"dilation": 2})
        return CONV2D.describe(x, weight, **geometry, **self.epilogue(filters))

    def add(self):
        shape = (*self.any((), (4,), (3, 50)), self.size())
        return ADD.describe(*[self.any(self.array, self.sliced)(*shape)] * 2)

    def rms_norm(self):
        n = self.any(8, 200, 4096)
        weight = self.any(None, self.array(n), self.array(n, dtype=FLOAT32))
        return RMS_NORM.describe(self.array(*self.any((), (4,), (3, 50)), n), weight)

    def rope(self):
        tokens, heads, dim = self.size(), self.any(1, 8), self.any(64, 128)
        q, k = (self.array(tokens, 6 * heads, dim)._replace(shape=(tokens, n * heads, dim)) for n in (4, 1))
        places, norm = self.array(tokens, dtype=INT64), self.any(None, self.array(dim))
        pool, table = (
            self.array(9, 16, heads, dim),
            self.array(99, self.any(32, dim), dtype=self.any(None, FLOAT32)),
        )
        cache = self.any({}, {"v": k, "k_cache": pool, "v_cache": pool, "slots": places})
        return ROPE.describe(
            q, k, table, places, interleaved=self.any(False, True), q_norm=norm, k_norm=norm, **cache
        )

    def topk_routing(self):
        grouped = {"score": "sigmoid", "bias": self.array(64, dtype=FLOAT32), "groups": 8, "top_groups": 4}
        options = self.any({}, {"normalize": False}, grouped)
        return TOPK_ROUTING.describe(self.array(self.size(), 64), self.any(1, 8), **options)


def pick(problem, gpu):
    shipped = library.shipped()
    best = selection.rank(problem, gpu, shipped.variants(shipped.arch_for(gpu)).values())[0]
    return best.variant, best.price


@pytest.mark.parametrize(
    "op",
    [
        "linear",
        "gated_linear",
        "matmul",
        "scaled_matmul",
        "in_fp8",
        "attention",
        "varlen_attention",
        "grouped_matmul",
        "moe",
        "conv2d",
        "add",
        "rms_norm",
        "rope",
        "topk_routing",
    ],
)
def test_a_recorded_row_has_the_key_the_pick_and_the_price_of_its_call(op):
    for seed in range(100):
        call = getattr(Calls(seed), op)()
        problems = call.lower().problems
        (row,) = {line_for(problem, call).row for problem in problems}
        again = row.call().lower().problems
        assert [one.key for one in again] == [one.key for one in problems], (seed, str(row))
        gpu = GPUS[("h100", "a100", "b200")[seed % 3]]
        assert [pick(one, gpu) for one in again] == [pick(one, gpu) for one in problems], (seed, str(row))


@pytest.mark.parametrize(
    "words",
    [
        "matmul batch=2 m=9 n=21 k=20 bias=yes activation=gelu out_dtype=fp32 padded=all shared=b",
        "matmul batch=2 m=9 n=24 k=16 shared=a activation=none",
        "matmul m=9 n=24 k=16 activation=gelu residual=yes",
        "gated_linear batch=2 m=9 n=21 k=16 activation=none padded=all",
        "gated_linear m=9 n=21 k=20",
        "matmul m=9 n=21 k=140 weights=fp8 precision=fp8 bias=yes activation=gelu",
        "gated_linear m=9 n=21 k=140 weights=fp8 group_size=140 precision=fp8",
        "scaled_matmul m=9 n=21 k=20 bias=yes out_dtype=half padded=all",
        "attention dtype=bf16 batch=2 heads_q=2 seq_q=5 seq_k=40 head_dim=64 head_dim_v=32 causal=yes "
        "mask_alignment=top_left lse=yes kv_start=yes kv_end=yes seq_k_from=9",
        "attention dtype=bf16 batch=2 heads_q=2 seq_q=9 seq_k=40 head_dim=64 varlen=yes "
        "lookahead=2 softcap=yes",
        "attention dtype=bf16 batch=3 heads_q=2 seq_q=9 seq_k=40 head_dim=64 "
        "page_size=8 pages=9 kv_dtype=fp8",
        "grouped_matmul tokens=9 top_k=2 experts=4 n=16 k=24 bias=yes form=per_choice",
        "grouped_matmul tokens=9 top_k=2 experts=4 n=16 k=24 form=offsets",
        "grouped_matmul tokens=9 top_k=2 experts=4 n=16 k=24 form=moe",
        "conv2d height=5 width=6 in_channels=8 out_channels=8 filter=2 bias=yes activation=relu "
        "weight_layout=nchw same_padding=yes",
        "add m=5 n=9 padded=all",
        "rms_norm m=5 n=24 weight_dtype=fp32",
        "rms_norm m=5 n=9 weighted=no",
        "rope tokens=5 heads_q=2 heads_kv=1 head_dim=32 rotary_dim=16 interleaved=yes qk_norm=yes "
        "table_dtype=bf16 page_size=4 kv_dtype=fp8",
        "topk_routing tokens=5 experts=16 top_k=2 score=sigmoid normalize=no bias=yes groups=4 top_groups=2",
    ],
)
def test_a_row_with_details_passes_its_check(words):
    op, *cells = words.split()
    kind = registry.workload_samples()[op].row
    row = kind.parse(dict(cell.split("=") for cell in cells))
    assert row == kind.parse(row.cells()) == kind.parse(dict(cell.split("=") for cell in str(row).split()))
    assert Case(row.call(), get_device(0), "normal").attempt(None) < 0.02
