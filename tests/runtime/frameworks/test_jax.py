import os

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.support import assert_equal, linear_case

# Or JAX would take most of a GPU's memory for itself.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax = pytest.importorskip("jax")

needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs CUDA JAX and a GPU")


def jax_case(backend, dtype="float16"):
    x, weight, expected = linear_case(dtype=dtype)
    return *(jax.device_put(array, jax.devices(backend)[0]) for array in (x, weight)), expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_host_arrays_give_a_host_array(dtype):
    x, weight, expected = jax_case("cpu", dtype)
    result = tw.linear(x, weight, out_dtype=getattr(jax.numpy, dtype))
    assert isinstance(result, jax.Array) and result.devices() == x.devices()
    assert_equal(np.asarray(result), expected)
    assert_equal(tw.asarray(result), expected)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=needs_gpu)])
def test_an_immutable_array_is_no_out(backend):
    x, weight, _ = jax_case(backend)
    with pytest.raises(tw.ShapeError, match="out is read-only"):
        tw.linear(x, weight, out=x @ weight.T)


def test_a_deleted_array_is_refused():
    x, weight, _ = jax_case("cpu")
    x.delete()
    with pytest.raises(tw.Error, match=r"^x "):
        tw.linear(x, weight)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacfwd])
def test_a_tracer_is_refused_with_what_works_under_jit(transform):
    x, weight, _ = jax_case("cpu")
    with pytest.raises(tw.UnsupportedError, match=r"^x is a JAX tracer.*tilewright\.jax"):
        transform(lambda x: tw.linear(x, weight))(x)


def test_a_callback_works_under_jit():
    x, weight, expected = jax_case("cpu")
    linear = jax.jit(lambda *operands: jax.pure_callback(tw.linear, expected, *operands))
    assert_equal(np.asarray(linear(x, weight)), expected)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_device_arrays_give_a_tensor_that_jax_consumes(dtype):
    x, weight, expected = jax_case("gpu", dtype)
    result = tw.linear(x * 1, weight)
    assert type(result) is tw.Tensor
    assert_equal(np.asarray(jax.dlpack.from_dlpack(result)), expected)
