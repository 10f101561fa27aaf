import pytest

import tilewright as tw
from emulator import cuda
from emulator.api import hooks
from tests.runtime.support import (
    InterfaceArray,
    M,
    N,
    address,
    assert_equal,
    device_case,
    full,
    hopper_matmul_kernels,
    isolated,
    linear_case,
)
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device

two_gpus = isolated(gpus="h100:2,h100:6")


@two_gpus
def test_a_call_runs_where_its_operands_are_and_leaves_the_current_device():
    with cuda.on_device(0):
        for device in (1, 0, 1):
            x, weight, expected = device_case(device, m=1500)
            result = tw.linear(x, weight)
            assert result.device == device
            assert_equal(result, expected)
            assert cuda.current_context() == cuda.primary_context(0)
    larger, smaller, _ = (launch.grid[0] for launch in hooks().take_launches())
    assert smaller < larger


@two_gpus
def test_an_interface_array_is_located_by_its_address():
    x, weight, expected = linear_case()
    stream = cuda.Stream(device=1)
    result = tw.linear(InterfaceArray(x, device=1), InterfaceArray(weight, device=1), stream=stream.handle)
    assert result.__dlpack_device__() == (2, 1)
    assert_equal(stream.read(address(result), (M, N)), expected)


@two_gpus
def test_two_devices_in_one_call_are_refused():
    (x0, weight0, _), (x1, weight1, _) = device_case(0), device_case(1)
    plan = tw.plan(tw.linear, x0, weight0)
    elsewhere = cuda.Stream(device=0).handle
    for words, call in (
        ("x is on device 0 and weight is on device 1", lambda: tw.linear(x0, weight1)),
        ("out is on device 0", lambda: tw.linear(x1, weight1, out=full((M, N), 0))),
        ("the plan is for 0", lambda: plan(x1, weight1)),
        ("is not on device 1", lambda: tw.linear(x1, weight1, out=full((M, N), 0, 1), stream=elsewhere)),
        ("is not on device 1", lambda: tw.linear(x1, weight1, stream=elsewhere)),
        ("pass device=1", lambda: tw.asarray(x1)),
    ):
        with pytest.raises(tw.ShapeError, match=words):
            call()
    assert hooks().take_launches() == []
    assert cuda.current_context() is None


@isolated(gpus="a100:4,h100:4")
def test_gpus_of_different_kinds():
    assert tw.is_available()
    assert [tw.tma_available(device) for device in (0, 1, 2)] == [False, True, False]
    for device in (0, 1, 0):
        x, weight, expected = device_case(device)
        assert_equal(tw.linear(x, weight), expected)
    assert [launch.kernel.split("_")[1] for launch in hooks().take_launches()] == ["sm80", "sm90a", "sm80"]


@isolated(gpus="h100:4")
def test_a_cubin_is_read_when_first_needed_or_by_preload():
    # Each read compiles its kernel, so only two ship.
    variants = library.shipped().variants_on(get_device(0))
    kept = {kernel.name for layout in ("nn", "nt") for kernel in hopper_matmul_kernels(layout=layout)}
    for name in set(variants) - kept:
        del variants[name]

    reads, read = [], library.Variant.read
    library.Variant.read = lambda variant: reads.append(variant.kernel.name) or read(variant)
    x, weight, _ = device_case()
    assert list(tw.plan(tw.linear, x, weight).kernels) == reads != sorted(kept)
    for _ in range(2):
        tw.preload()
        assert sorted(reads) == sorted(kept)
    assert hooks().take_launches() == []
