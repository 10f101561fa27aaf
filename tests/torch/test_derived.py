"""What is derived from an op: its schema, its fake, and the handling of what it mutates."""

import inspect
import subprocess

import pytest
import torch

import tilewright as tw
import tilewright.torch as twt
from tests.runtime import toy
from tests.runtime.docstrings import check_sections, run_example
from tests.support.paths import BUILD
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device
from tilewright.torch._library import TorchOp

OPS = torch.ops.tilewright
ACCUMULATE, BUTTERFLY = TorchOp(toy.ACCUMULATE), TorchOp(toy.BUTTERFLY)

CONFIG = "str? config=None"
PACKED = f"{CONFIG}, str? packings=None"
PRECISION = "str? precision=None"
PRODUCT = "Tensor? bias, str? activation, ScalarType? out_dtype, str precision, Tensor? residual=None"
ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? kv_start, Tensor? kv_end, "
    "str causal, float? scale, SymInt? window"
)
# Exported programs hold these, so one may only grow at its end, by arguments that have defaults.
APPENDED = "SymInt? window_left=None, SymInt? window_right=None, float? softcap=None"
VARLEN = (
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqlens_k, "
    "Tensor? page_table, Tensor? sinks, Tensor? k_scale, Tensor? v_scale, bool causal, float? scale, "
    "SymInt? window, SymInt? window_left, SymInt? window_right, float? softcap"
)
SCHEMAS = [
    f"matmul(Tensor a, Tensor b, {PRODUCT}, {CONFIG}) -> Tensor",
    f"linear(Tensor x, Tensor weight, {PRODUCT}, {PACKED}) -> Tensor",
    f"gated_linear(Tensor x, Tensor gate, Tensor up, str? activation, {PACKED}, {PRECISION}) -> Tensor",
    f"dequantize(Tensor weight, ScalarType? dtype, {PACKED}) -> Tensor",
    f"quantize_fp8(Tensor x, str scales, {CONFIG}) -> (Tensor, Tensor)",
    "scaled_matmul(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType? out_dtype, "
    f"{CONFIG}) -> Tensor",
    f"attention({ATTENTION}, {CONFIG}, {APPENDED}) -> Tensor",
    f"attention_with_lse({ATTENTION}, {CONFIG}, {APPENDED}) -> (Tensor, Tensor)",
    f"varlen_attention({VARLEN}, {CONFIG}) -> Tensor",
    f"varlen_attention_with_lse({VARLEN}, {CONFIG}) -> (Tensor, Tensor)",
    "write_kv_cache(Tensor k, Tensor? v, Tensor(k_cache!) k_cache, Tensor(v_cache!)? v_cache, Tensor slots, "
    f"Tensor? k_scale, Tensor? v_scale, {CONFIG}) -> ()",
    "grouped_matmul(Tensor x, Tensor weights, Tensor? expert_ids, Tensor? offsets, Tensor? bias, "
    f"{PACKED}, {PRECISION}) -> Tensor",
    "moe(Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor routing_weights, "
    f"Tensor? residual=None, {PACKED}, Tensor? gate_up_bias=None, Tensor? down_bias=None, "
    f"str? activation=None, float? limit=None, bool? interleaved=None, {PRECISION}) -> Tensor",
    "conv2d(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, str? padding_name, "
    f"int[] dilation, str? activation, {CONFIG}) -> Tensor",
    f"rms_norm(Tensor x, Tensor? weight, float eps, float weight_offset, {CONFIG}) -> Tensor",
    "rope(Tensor(q!) q, Tensor(k!) k, Tensor cos_sin, Tensor positions, Tensor? q_norm, Tensor? k_norm, "
    "Tensor? v, Tensor(k_cache!)? k_cache, Tensor(v_cache!)? v_cache, Tensor? slots, Tensor? k_scale, "
    f"Tensor? v_scale, bool interleaved, float eps, {CONFIG}) -> ()",
    "topk_routing(Tensor logits, Tensor? bias, int top_k, str score, bool normalize, int groups, "
    f"int top_groups, float scale, {CONFIG}) -> (Tensor, Tensor)",
    f"accumulate(Tensor(total!) total, Tensor x, Tensor(twin!)? twin, float factor, {CONFIG}) -> ()",
    f"butterfly(Tensor a, Tensor b, Tensor(total!)? total, {CONFIG}) -> (Tensor, Tensor)",
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_the_schema(schema):
    assert str(getattr(OPS, schema.partition("(")[0]).default._schema) == f"tilewright::{schema}"


@pytest.mark.parametrize("name", sorted(set(twt.__all__) - {"patch", "unpatch"}))
def test_a_function_takes_what_ours_does(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.name not in ("out", "stream")]

    assert parameters(twt) == parameters(tw)


@pytest.mark.parametrize("name", twt.__all__)
def test_the_docstring(name):
    check_sections(getattr(twt, name))
    run_example(getattr(twt, name), tilewright=tw, torch=torch, device="cpu")


def test_fakes_take_sizes_that_depend_on_data():
    def layer(x, weight, keep):
        return twt.linear(x[keep], weight)

    arguments = torch.ones(4, 16).half(), torch.ones(8, 16).half(), torch.tensor([True, False, True, True])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert torch.equal(
            torch.compile(layer, fullgraph=True, backend="eager")(*arguments), layer(*arguments)
        )


@pytest.fixture(scope="module")
def toy_library(tmp_path_factory):
    folder, arch = tmp_path_factory.mktemp("toy"), library.shipped().arch_for(get_device(0).gpu)
    subprocess.run([BUILD / "venv/bin/python", "-m", "tests.runtime.toy", folder, arch.name], check=True)
    return library.Library(folder / "cubins")


@pytest.fixture
def vectors(toy_library, monkeypatch):
    monkeypatch.setattr(library, "shipped", lambda: toy_library)
    torch.compiler.reset()
    return lambda size=10: [torch.arange(size, dtype=torch.float32) * step for step in (1, 2, 5)]


def test_opcheck(vectors):
    for last in (None, vectors()[2]):
        torch.library.opcheck(OPS.accumulate.default, (*vectors()[:2], last, 2.0))
        torch.library.opcheck(OPS.butterfly.default, (*vectors()[:2], last))


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_mutations_keep_their_order_for_any_size(vectors, backend):
    def program(a, b, total):
        before = total.clone()
        plus, minus = BUTTERFLY((a, b, total))
        assert ACCUMULATE((total, minus, plus), (2.0,)) is None
        return before, plus, minus, total + 1

    run = torch.compile(program, fullgraph=True, dynamic=True, backend=backend) if backend else program
    for size, stance in ((10, "default"), (17, "fail_on_recompile")):
        a, b, total = vectors(size)
        with torch.compiler.set_stance(stance):
            results = run(a, b, total)
        torch.testing.assert_close([*results, total], [5 * a, a, -a, 4 * a + 1, 4 * a], rtol=0, atol=0)


def test_a_fake_explains_a_mistake(vectors):
    a, b, _ = (x.to("meta") for x in vectors())
    with pytest.raises(tw.ShapeError, match=r"x is \(9,\); it must be \(10,\)"):
        ACCUMULATE((a, b[1:], None), (1.0,))


@pytest.mark.parametrize("call", [ACCUMULATE, lambda tensors, options: OPS.accumulate(*tensors, *options)])
def test_autograd_learns_that_a_saved_tensor_has_changed(vectors, call):
    total, x, weight = vectors()
    loss = (total * weight.requires_grad_()).sum()
    call((total, x, None), (1.0,))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_mutation_that_autograd_would_have_to_follow_is_refused(vectors):
    total, x, _ = vectors()
    with pytest.raises(tw.UnsupportedError, match="accumulate writes total, twin in place"):
        ACCUMULATE((total, x.requires_grad_(), None), (1.0,))
    assert torch.equal(total, vectors()[0])
    with torch.no_grad():
        ACCUMULATE((total, x, None), (1.0,))
    assert torch.equal(total, 3 * vectors()[0])
