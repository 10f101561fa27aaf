"""DLPack and __cuda_array_interface__, in both directions."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from tests.runtime.support import (
    DLPackArray,
    InterfaceArray,
    K,
    M,
    N,
    address,
    assert_equal,
    device_case,
    full,
    integers,
    linear_case,
    run_python,
)
from tilewright.runtime import _capsules

ALL_K = np.full((M, N), K, np.float16)


def as_interface(values):
    return InterfaceArray(values)


def as_dlpack(values):
    return DLPackArray(tw.asarray(values))


@pytest.mark.parametrize("wrap", [as_interface, as_dlpack])
def test_foreign_operands_give_a_tensor(wrap):
    for seed in range(2):
        x, weight, expected = linear_case(seed=seed)
        result = tw.linear(wrap(x), wrap(weight))
        assert type(result) is tw.Tensor
        assert_equal(result, expected)


@pytest.mark.parametrize("wrap", [as_interface, as_dlpack])
def test_a_foreign_out_is_written_and_returned(wrap):
    x, weight, expected = device_case()
    out = wrap(np.full((M, N), np.nan, np.float16))
    assert tw.linear(x, weight, out=out) is out
    assert_equal(tw.asarray(out), expected)


def test_interface_strides_count_bytes():
    values = integers((6, 8))
    view = tw.asarray(InterfaceArray(values, shape=(4, 6), strides=(4, 16)))
    assert view.strides == (2, 8)
    assert_equal(view, values.T[::2])


@pytest.mark.parametrize(
    ("entries", "error", "words"),
    [
        ({"strides": (129, 2)}, tw.UnsupportedError, "not whole elements"),
        ({"typestr": ">f2"}, tw.UnsupportedError, "'>f2'"),
        ({"typestr": "|V2"}, tw.UnsupportedError, "need DLPack"),
        ({"mask": object()}, tw.UnsupportedError, "masked"),
        ({"data": (0, False)}, tw.ShapeError, "no memory"),
        ({"data": (ALL_K.ctypes.data, False)}, tw.ShapeError, "not GPU memory"),
        ({"strides": (2,)}, tw.ShapeError, "strides"),
        ({"shape": (-M, K)}, tw.ShapeError, "shape"),
        ({"stream": 77}, tw.ShapeError, "stream"),
    ],
)
def test_a_bad_interface_is_explained(entries, error, words):
    x, weight, _ = linear_case()
    with pytest.raises(error, match=words):
        tw.linear(InterfaceArray(x, **entries), tw.asarray(weight))


def test_an_address_between_elements_is_refused():
    array = InterfaceArray(integers(8), shape=(4,))
    array.__cuda_array_interface__["data"] = (array.address + 1, False)
    with pytest.raises(tw.ShapeError, match="not a multiple of its element's size"):
        tw.asarray(array)


def test_a_call_waits_for_the_stream_that_the_interface_names(stream):
    consumer = cuda.Stream()
    x, weight = InterfaceArray(np.zeros((M, K), np.float16), stream=stream.handle), full((N, K), 1)
    for value, chosen in ((1, cuda.legacy_stream()), (2, consumer)):
        stream.fill(x.address, M * K, value)
        result = tw.linear(x, weight, stream=chosen.handle)
        assert_equal(chosen.read(address(result), (M, N)), value * ALL_K)


def test_a_dlpack_producer_is_told_the_stream_of_each_call(stream):
    x, weight, _ = device_case()
    producer = DLPackArray(x)
    for chosen in (None, 0, 2, stream.handle):
        tw.linear(producer, weight, stream=chosen)
    tw.plan(tw.linear, producer, weight)
    assert producer.consumers == [1, 1, 2, stream.handle, -1]


def test_a_producer_from_before_dlpack_1_works():
    class Old(DLPackArray):
        def __dlpack__(self, stream=None):
            return self.tensor.__dlpack__(stream=stream)

    x, weight, expected = device_case(dtype="bfloat16")
    assert_equal(tw.linear(Old(x), Old(weight)), expected)


def test_an_array_on_another_kind_of_device_is_refused():
    x, weight, _ = device_case()
    rocm = DLPackArray(x)
    rocm.__dlpack_device__ = lambda: (10, 0)
    with pytest.raises(tw.UnsupportedError, match="x is on DLPack device type 10"):
        tw.linear(rocm, weight)


@pytest.mark.parametrize("wrap", [as_interface, as_dlpack])
def test_a_foreign_operand_lives_until_its_launch_has_run(emulator, wrap):
    x, weight, expected = linear_case()
    operand, weight = wrap(x), tw.asarray(weight)
    alive = weakref.ref(operand)
    result = tw.linear(operand, weight)
    del operand
    gc.collect()
    assert alive() is not None
    assert_equal(result, expected)
    assert alive() is None


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_describes_the_view_and_keeps_it_alive(max_version):
    view = tw.zeros((4, 6), "bfloat16")[1:, ::2].T
    capsule, alive, start = view.__dlpack__(max_version=max_version), weakref.ref(view), address(view)
    del view
    assert ("versioned" in repr(capsule)) == (max_version is not None)
    assert _capsules.describe(capsule) == (start, (4, 16, 1), (3, 3), (2, 6), False)
    assert alive() is not None
    del capsule
    assert alive() is None


@pytest.mark.parametrize("wish", [{"copy": True}, {"dl_device": (1, 0)}])
def test_export_never_copies(wish):
    with pytest.raises(BufferError, match="in place"):
        tw.zeros(3, "float16").__dlpack__(**wish)


def test_read_only_survives_views_and_export():
    view = tw.asarray(InterfaceArray(integers((4, 4)), read_only=True))[1:].T
    assert view.__cuda_array_interface__["data"][1] is True
    assert _capsules.describe(view.__dlpack__(max_version=(1, 0)))[-1] is True
    with pytest.raises(BufferError, match="read-only"):
        view.__dlpack__()


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_dlpack_consumer_waits_for_the_launch(stream, on_side_stream):
    x, weight, expected = device_case()
    result = tw.linear(x, weight, stream=cuda.Stream().handle if on_side_stream else None)
    start, *_ = _capsules.describe(result.__dlpack__(stream=stream.handle))
    assert_equal(stream.read(start, (M, N)), expected)


def test_a_consumer_that_asks_for_no_order_gets_none(emulator, stream):
    x, weight, _ = device_case()
    out = tw.linear(x, weight, out=full((M, N), K))
    out.__dlpack__(stream=-1)
    assert_equal(stream.read(address(out), (M, N)), ALL_K)


def test_the_exported_interface_names_a_stream_that_has_the_result(stream):
    x, weight, expected = device_case()
    result = tw.linear(x, weight, stream=stream.handle)
    interface = result.__cuda_array_interface__
    assert (interface["shape"], interface["strides"], interface["typestr"]) == ((M, N), (2 * N, 2), "<f2")
    assert_equal(cuda.Stream(handle=interface["stream"]).read(interface["data"][0], (M, N)), expected)


def test_a_dtype_that_the_interface_cannot_name_has_none():
    assert not hasattr(tw.zeros(3, "bfloat16"), "__cuda_array_interface__")


def test_a_consumer_may_release_a_capsule_without_the_gil():
    tensor = tw.zeros(3, "float16")
    capsule, alive = tensor.__dlpack__(max_version=(1, 0)), weakref.ref(tensor)
    del tensor
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype = ctypes.POINTER(ctypes.c_void_p)
    managed = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
    api.PyCapsule_SetName(ctypes.py_object(capsule), b"used_dltensor_versioned")
    del capsule
    assert alive() is not None
    # After the version and the owner comes the deleter, and a CFUNCTYPE is called with the GIL released.
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(managed[2])(managed)
    assert alive() is None


def test_a_process_may_exit_with_capsules_and_launches_outstanding():
    script = """
from tests.runtime.support import *
x, weight, _ = device_case()
capsule = tw.linear(DLPackArray(x), weight, stream=cuda.Stream().handle).__dlpack__()
"""
    assert run_python("-c", script).stderr == ""
