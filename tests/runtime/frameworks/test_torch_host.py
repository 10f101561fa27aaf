import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.runtime.support import K, M, N, assert_equal, integers, linear_case
from tilewright.dtypes import DTYPES


def torch_case(dtype=torch.float16):
    return (torch.from_numpy(array).to(dtype) for array in linear_case())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_host_tensors_give_a_host_tensor(dtype):
    x, weight, expected = torch_case(dtype)
    result = tw.linear(x, torch.nn.Parameter(weight), out_dtype=dtype)
    assert type(result) is torch.Tensor and not result.requires_grad
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert torch.equal(tw.matmul(x[1::2], weight.T), expected[1::2])


def test_torch_wins_over_numpy_and_ignores_the_default_device():
    x, weight, expected = torch_case()
    with torch.device("meta"):
        assert torch.equal(tw.linear(x.numpy(), weight), expected)


def test_a_strided_out():
    x, weight, expected = torch_case(torch.bfloat16)
    buffer = torch.full((N + 1, M), 7, dtype=torch.bfloat16)
    out = buffer[1:].T
    assert tw.linear(x, weight, out=out) is out
    assert torch.equal(out, expected) and (buffer[0] == 7).all()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: x._neg_view(), tw.UnsupportedError, "x is lazily negated"),
        (lambda x: x.to_sparse(), tw.UnsupportedError, "x must be a plain strided tensor"),
        (lambda x: torch.nested.nested_tensor([x], layout=torch.jagged), tw.UnsupportedError, "not a nested"),
        (lambda x: x.to("meta"), tw.UnsupportedError, "x is on torch's meta device"),
        (lambda x: x.to(torch.complex64), tw.UnsupportedError, "complex64"),
        (lambda x: torch._efficientzerotensor((M, K), dtype=x.dtype), tw.ShapeError, "no memory"),
    ],
)
def test_a_tensor_whose_memory_is_not_its_value_is_refused(change, error, words):
    x, weight, _ = torch_case()
    with pytest.raises(error, match=words):
        tw.linear(change(x), weight)


def test_an_expanded_out_is_refused():
    x, weight, expected = torch_case()
    with pytest.raises(tw.ShapeError, match="may overlap"):
        tw.linear(x, weight, out=expected[0].expand(M, N))


def test_asarray_converts():
    x, _, _ = torch_case(torch.bfloat16)
    assert_equal(tw.asarray(x.T, torch.float16), x.T.half().numpy())


def as_host_capsule(capsule, versioned):
    """The emulator's memory is the host's, so only the device type keeps CPU torch from consuming it."""
    python = ctypes.PyDLL(None)
    python.PyCapsule_GetPointer.restype = ctypes.c_void_p
    name, offset = (b"dltensor_versioned", 40) if versioned else (b"dltensor", 8)
    device_type = ctypes.c_int.from_address(
        python.PyCapsule_GetPointer(ctypes.py_object(capsule), name) + offset
    )
    assert device_type.value == 2
    device_type.value = 1
    return capsule


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("dtype", [dtype.name for dtype in DTYPES])
def test_torch_consumes_and_releases_our_capsules(emulator, dtype, versioned):
    values = (np.abs(integers((4, 6))) + 1).astype(dtype)
    view = tw.asarray(values)[1:, ::2].T
    capsule, alive = view.__dlpack__(max_version=(1, 0) if versioned else None), weakref.ref(view)
    tensor = torch.from_dlpack(as_host_capsule(capsule, versioned))
    del view, capsule
    assert (tensor.dtype, tensor.stride()) == (getattr(torch, dtype), (2, 6))
    assert tensor.float().tolist() == values[1:, ::2].T.astype(np.float32).tolist()
    assert alive() is not None
    del tensor
    gc.collect()
    assert alive() is None
