"""tilewright.jax, on JAX's default platform. The GPU check runs this file on the CUDA one."""

import functools
import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import tilewright as tw
from tilewright.runtime.op import OPS

# Or JAX would take most of a GPU's memory for itself.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax = pytest.importorskip("jax")
jnp = jax.numpy
twj = pytest.importorskip("tilewright.jax")

random = np.random.default_rng(0)
on_gpu = jax.default_backend() == "gpu"
# The GPU check leaves out what is exhaustive, and a GPU has time for all of these.
exhaustive = pytest.mark.usefixtures("request") if on_gpu else pytest.mark.exhaustive


def whole(*shape, dtype=bfloat16, low=-1, high=2):
    return random.integers(low, high, shape).astype(dtype)


def indices(*values):
    return np.array(values, np.int32)


def same(found, expected):
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(mine, np.float32), np.asarray(theirs, np.float32))


def calls_in(function, *arguments):
    """How many of our calls the program has, and whether it loops."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return text.count('custom_call_target="tilewright_'), " while(" in text


def cache():
    return whole(3, 16, 1, 64)


# By op, the arrays and the options.
CALLS = {
    "linear": (
        {"x": whole(2, 5, 64), "weight": whole(24, 64), "bias": whole(24), "residual": whole(2, 5, 24)},
        {"activation": "relu"},
    ),
    "matmul": ({"a": whole(2, 5, 64), "b": whole(2, 64, 24)}, {"out_dtype": jnp.float32}),
    "gated_linear": ({"x": whole(5, 64), "gate": whole(24, 64), "up": whole(24, 64)}, {}),
    "scaled_matmul": (
        {"a": whole(5, 64, dtype=float8_e4m3fn), "b": np.asfortranarray(whole(64, 32, dtype=float8_e4m3fn))}
        | {"scale_a": whole(5, 1, dtype="f4", high=9), "scale_b": whole(1, 32, dtype="f4")},
        {},
    ),
    "quantize_fp8": ({"x": whole(5, 256, high=99)}, {}),
    "conv2d": (
        {"x": whole(2, 5, 6, 64).transpose(0, 3, 1, 2), "weight": whole(8, 3, 3, 64).transpose(0, 3, 1, 2)},
        {"padding": (1, 0)},
    ),
    "attention": (
        {"q": whole(2, 3, 64), "k": whole(1, 600, 64), "v": whole(1, 600, 64)},
        {"causal": "bottom_right", "return_lse": True},
    ),
    "varlen_attention": (
        {"q": whole(3, 2, 64), "k": cache(), "v": cache(), "cu_seqlens_q": indices(0, 1, 3)}
        | {"seqlens_k": indices(20, 5), "page_table": indices([2, 0], [1, 1])},
        {"causal": True},
    ),
    "write_kv_cache": (
        {"k": whole(2, 1, 64), "v": whole(2, 1, 64), "k_cache": cache(), "v_cache": cache()}
        | {"slots": indices(40, 3)},
        {},
    ),
    "rope": (
        {"q": whole(2, 2, 64), "k": whole(2, 1, 64), "cos_sin": whole(8, 64, dtype="f4")}
        | {"positions": indices(7, 1), "k_cache": cache(), "slots": indices(40, 3)},
        {},
    ),
    "rms_norm": ({"x": whole(5, 64), "weight": whole(64)}, {"eps": 0.5}),
    "topk_routing": ({"logits": whole(5, 8, high=9)}, {"top_k": 2}),
    "grouped_matmul": (
        {"x": whole(5, 64), "weights": whole(3, 24, 64), "expert_ids": whole(5, dtype="i4", high=3)},
        {},
    ),
    "moe": (
        {"x": whole(5, 64), "gate_up": whole(3, 128, 64), "down": whole(3, 64, 64)}
        | {"expert_ids": whole(5, 2, dtype="i4", high=3), "routing_weights": whole(5, 2, dtype="f4")},
        {},
    ),
}


def eagerly(name, arrays, options):
    copies = {key: x.copy("K") for key, x in arrays.items()}
    results = getattr(tw, name)(**copies, **options)
    return [results, *(copies[key] for key in OPS[getattr(tw, name)].mutates if key in copies)]


def test_every_op_is_there_but_add():
    ours = {op.name for op in OPS.values() if op.name in tw.__all__}
    assert set(CALLS) == set(twj.__all__) - {"device_put"} == ours - {"add"}
    assert list(inspect.signature(twj.rms_norm).parameters) == [
        "x",
        "weight",
        "eps",
        "weight_offset",
        "config",
    ]


@pytest.mark.parametrize(
    "name",
    [one if one in ("linear", "attention", "rope") else pytest.param(one, marks=exhaustive) for one in CALLS],
)
def test_under_jit_an_op_gives_the_bits_of_the_plain_call(name):
    arrays, options = CALLS[name]
    given = jax.tree.map(jnp.asarray, arrays)
    same(jax.jit(functools.partial(getattr(twj, name), **options))(**given), eagerly(name, arrays, options))
    same(given, arrays)


@pytest.mark.parametrize(
    ("name", "mapped", "loops"),
    [
        ("linear", "x", False),
        ("linear", "weight bias", True),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                ("linear", "residual", False),
                ("matmul", "b", False),
                ("attention", "q", False),
                ("topk_routing", "logits", False),
                ("rope", "q positions", True),
                ("matmul", "a b", False),
                ("matmul", "a", False),
                ("gated_linear", "x", False),
                ("scaled_matmul", "a", False),
                ("scaled_matmul", "scale_b", True),
                ("quantize_fp8", "x", False),
                ("conv2d", "x", False),
                ("attention", "k", False),
                ("attention", "q k v", False),
                ("varlen_attention", "q", True),
                ("write_kv_cache", "k", True),
                ("rms_norm", "x", False),
                ("grouped_matmul", "expert_ids", False),
                ("moe", "x routing_weights", False),
            ]
        ),
    ],
)
def test_vmap_makes_one_call_where_it_can(name, mapped, loops):
    arrays, options = CALLS[name]
    each = [{key: np.roll(arrays[key], shift) for key in mapped.split()} for shift in range(2)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays, -1), *each)
    function = jax.vmap(lambda own: getattr(twj, name)(**arrays | own, **options), in_axes=-1)
    expected = [eagerly(name, arrays | own, options) for own in each]
    same(function(stacked), jax.tree.map(lambda *results: np.stack(results), *expected))
    assert calls_in(function, stacked) == (1, loops)


def plain_linear(x, weight, bias=0, residual=0, activation=None):
    sums = x @ weight.T + bias
    return (jax.nn.relu(sums) if activation else sums) + residual


def gradients(function, arrays, dtype=None):
    def loss(arrays):
        result = function(**arrays).astype(jnp.float32)
        return (result * (jnp.arange(result.size).reshape(result.shape) % 3 - 1)).sum()

    found = jax.jit(jax.grad(loss))(jax.tree.map(lambda x: jnp.asarray(x, dtype or x.dtype), arrays))
    return {key: found[key].astype(x.dtype) for key, x in arrays.items()}


@exhaustive
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 1, 8, 16), (3, 16, 24)),
        ((2, 8, 16), (16, 24)),
        ((16,), (2, 16, 8)),
        ((2, 8, 16), (16,)),
        ((16,), (16,)),
    ],
)
def test_the_gradients_of_matmul(a, b):
    arrays = {"a": whole(*a), "b": whole(*b)}
    same(gradients(twj.matmul, arrays), gradients(lambda a, b: a @ b, arrays, "f4"))


def test_the_gradients_of_linear():
    arrays, options = CALLS["linear"]
    ours, plain = (functools.partial(one, **options) for one in (twj.linear, plain_linear))
    same(gradients(ours, arrays), gradients(plain, arrays, "f4"))
    # The weight's gradient alone takes one product, and XLA copies no transpose for it.
    x, weight = whole(8, 64), whole(24, 64)
    program = jax.jit(lambda x, g: jax.vjp(lambda w: twj.linear(x, w), weight)[1](g)[0]).lower(
        x, whole(8, 24)
    )
    text = program.compile().as_text()
    assert text.count("custom_call_target") == 1 and " copy(" not in text and " transpose(" not in text


@exhaustive
def test_the_gradients_of_gated_linear():
    arrays, _ = CALLS["gated_linear"]
    ours = gradients(functools.partial(twj.gated_linear, activation="relu"), arrays)
    same(ours, gradients(lambda x, gate, up: jax.nn.relu(x @ gate.T) * (x @ up.T), arrays, "f4"))


@exhaustive
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_the_slope_of_each_activation(activation):
    """In float32, where a wrong kind of GELU shows."""
    arrays = {"x": whole(4, 8, dtype="f4"), "weight": whole(8, 8, dtype="f4")}
    plain = {"gelu": functools.partial(jax.nn.gelu, approximate=False), "gelu_tanh": jax.nn.gelu}
    with jax.default_matmul_precision("highest"):
        expected = gradients(lambda x, weight: plain.get(activation, jax.nn.silu)(x @ weight.T), arrays)
    found = gradients(functools.partial(twj.linear, activation=activation), arrays)
    np.testing.assert_allclose(found["x"], expected["x"], atol=1e-5)


@exhaustive
def test_a_float32_gradient_may_lie_outside_float16s_range():
    x, weight = np.ones((1, 8), "f2"), np.full((8, 8), 2.0**-10, "f2")
    _, back = jax.vjp(lambda x: twj.linear(x, weight, out_dtype="float32"), x)
    same(back(np.full((1, 8), 65536, "f4")), np.full((1, 8), 512, "f2"))


@exhaustive
def test_gradients_for_each_example_and_of_gradients():
    x, weight = whole(2, 8, 16), whole(8, 16)

    def penalty(linear, dtype):
        def loss(weight, x):
            return (linear(x, weight).astype("f4") ** 2).sum() / 2

        def total(weight):
            return jax.vmap(jax.grad(loss), (None, 0))(weight, x.astype(dtype))[:, :2, :2].astype("f4").sum()

        return jax.jit(jax.grad(total))(weight.astype(dtype)).astype(bfloat16)

    same(penalty(twj.linear, bfloat16), penalty(plain_linear, "f4"))


@exhaustive
def test_quantised_weights_are_a_pytree():
    x, weight = whole(5, 128), tw.QuantizedWeight.quantize(whole(24, 128, low=0) * 7, "int4")
    with pytest.raises(tw.ShapeError, match=r"^weight is a tw.Tensor's memory.*tilewright\.jax\.device_put"):
        twj.linear(x, weight)
    moved, dense = twj.device_put(weight), weight.dequantize().numpy()
    same(jax.jit(twj.linear)(x, moved), tw.linear(x, weight))
    same(
        gradients(lambda x: twj.linear(x, moved), {"x": x}), gradients(lambda x: x @ dense.T, {"x": x}, "f4")
    )


@exhaustive
def test_a_donated_cache_is_written_in_place():
    arrays, _ = CALLS["write_kv_cache"]
    given = {key: jnp.array(x) + 0 for key, x in arrays.items()}
    address = given["k_cache"].unsafe_buffer_pointer()
    step = jax.jit(lambda k_cache: twj.write_kv_cache(**given | {"k_cache": k_cache})[0], donate_argnums=0)
    written = step(given["k_cache"])
    assert written.unsafe_buffer_pointer() == address
    same(written, eagerly("write_kv_cache", arrays, {})[1])


@exhaustive
def test_empty_arrays_and_a_scan():
    same(twj.linear(whole(0, 64), whole(24, 64)), np.zeros((0, 24), bfloat16))
    x, weights = whole(5, 64), np.stack([np.roll(np.eye(64), 1, 0).astype(bfloat16)] * 3)
    same(jax.lax.scan(lambda x, weight: (twj.linear(x, weight), None), x, weights)[0], np.roll(x, 3, 1))


def test_wrong_calls_raise_as_they_are_traced():
    x, weight = whole(5, 64), whole(24, 64)
    with pytest.raises(tw.ShapeError, match=r"weight is \(24, 32\)"):
        jax.eval_shape(twj.linear, x, weight[:, :32])
    with pytest.raises(tw.ShapeError, match=r"^weight is NoneType; it must be a JAX array"):
        twj.linear(x, None)
    with pytest.raises(tw.UnsupportedError, match=r"^x: dtype .*complex64"):
        twj.rms_norm(x.astype("complex64"))
    with pytest.raises(tw.ShapeError, match=r"^eps is .*static under jax\.jit"):
        jax.jit(twj.rms_norm)(x, eps=0.5)
    with pytest.raises(TypeError, match=r"linear\(\): got an unexpected keyword argument 'out'"):
        twj.linear(x, weight, out=x)
    with pytest.raises(tw.UnsupportedError, match="rms_norm has no gradient"):
        jax.grad(lambda x: twj.rms_norm(x).sum())(x)
    q = whole(1, 8, 64)
    jax.eval_shape(lambda q: twj.attention(q, q, q, causal=True), q)
    with pytest.raises(tw.ShapeError, match="causal"):
        jax.eval_shape(lambda q: twj.attention(q, q, q, causal=1), q)


RESTORE = """
import pickle, sys, numpy, tilewright.jax
from jax.experimental.serialize_executable import deserialize_and_load
saved, x, weight, expected = pickle.load(sys.stdin.buffer)
assert (numpy.asarray(deserialize_and_load(*saved)(x, weight)) == expected).all()
"""


@exhaustive
def test_a_saved_executable_runs_in_another_process():
    from jax.experimental.serialize_executable import serialize

    x, weight = whole(5, 64), whole(24, 64)
    saved = serialize(jax.jit(twj.linear).lower(x, weight).compile())
    assert len(str(jax.make_jaxpr(twj.linear)(x, weight))) < 3000
    given = pickle.dumps((saved, x, weight, tw.linear(x, weight)))
    subprocess.run([sys.executable, "-c", RESTORE], input=given, check=True)


SHARDED = """
import jax, numpy as np, tilewright.jax as twj
from jax.sharding import PartitionSpec as P
x = jax.numpy.asarray(np.arange(8 * 64).reshape(8, 64) % 3, "bfloat16")
mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ["rows"])
linear = jax.shard_map(twj.linear, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"), check_vma=False)
assert mesh.size == 2 and (jax.jit(linear)(x, x) == x @ x.T).all()
"""


@exhaustive
def test_shard_map_gives_each_device_its_rows():
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], env=env, check=True)


@pytest.mark.skipif(not on_gpu, reason="needs CUDA JAX and a GPU")
def test_a_chain_of_calls_in_a_command_buffer():
    """XLA captures a run of five or more launches as a CUDA graph, and updates it for new addresses."""
    shift = jnp.asarray(np.roll(np.eye(64), 1, 0), bfloat16)
    chain = jax.jit(lambda x: functools.reduce(lambda x, _: -twj.linear(x, shift), range(8), x))
    for x in [whole(5, 64) for _ in range(3)]:
        same(chain(x), np.roll(x, 8, 1))
