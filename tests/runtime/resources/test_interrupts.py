import contextlib
import ctypes
import gc
import itertools

import numpy as np

import tilewright as tw
from emulator import cuda
from emulator.api import hooks
from tests.runtime.resources.interrupts import INTERRUPTS, interrupt_repeatedly
from tests.runtime.support import (
    DLPackArray,
    InterfaceArray,
    assert_equal,
    device_case,
    isolated,
    linear_case,
)
from tilewright.runtime.cuda.device import get_device

on_the_second_gpu = isolated(gpus="h100:4,h100:4", execute=0)


def free_bytes(device):
    """Running out of memory makes Tilewright give back all that it holds idle."""
    gc.collect()
    with contextlib.suppress(tw.DriverError):
        tw.empty(1 << 45, "uint8", device)
    return cuda.free_bytes(device)


def capture_mode():
    mode, other = ctypes.c_int(cuda.CAPTURE_GLOBAL), ctypes.c_int()
    cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    other.value = mode.value
    cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(other))
    return mode.value


def survives(call, device=1, count=INTERRUPTS):
    def thread_is_as_it_was():
        assert (cuda.current_context(), capture_mode()) == (cuda.primary_context(0), cuda.CAPTURE_GLOBAL)

    before = free_bytes(device)
    with cuda.on_device(0):
        interrupt_repeatedly(call, thread_is_as_it_was, count)
    assert cuda.current_context() is None
    assert free_bytes(device) == before


@on_the_second_gpu
def test_every_interrupt_of_a_call_is_raised_and_leaves_nothing_behind():
    (x, weight, _), stream = device_case(1), cuda.Stream(device=1)
    survives(lambda: tw.linear(x, weight))
    survives(lambda: tw.linear(x, weight, stream=stream.handle))

    q, k = tw.zeros((1, 1, 64), "float16", 1), tw.zeros((1, 2048, 64), "float16", 1)
    assert tw.plan(tw.attention, q, k, k).workspace_bytes
    survives(lambda: tw.attention(q, k, k, return_lse=True))


@on_the_second_gpu
def test_so_is_every_interrupt_of_an_exchange_or_a_copy():
    (x, weight, _), stream = linear_case(), cuda.Stream(device=1)
    foreign = DLPackArray(tw.asarray(x, device=1)), InterfaceArray(weight, device=1, stream=stream.handle)
    few = INTERRUPTS // 4
    survives(lambda: tw.linear(*foreign).__dlpack__(stream=stream.handle), count=few)
    survives(lambda: tw.asarray(np.ones(8), device=1).numpy(), count=few)
    survives(lambda: tw.zeros(8, "float16", 1), count=few)
    survives(lambda: tw.linear(x, weight), device=0, count=few)


@on_the_second_gpu
def test_a_block_that_is_interrupted_before_it_begins_is_left_all_the_same():
    """Some versions of Python then skip `__exit__`."""
    device = get_device(1)
    survives(lambda: device.current().__enter__(), count=10)
    survives(lambda: device.resources.workspace(256, 0).__enter__(), count=10)


@isolated(gpus="h100:4,h100:4")
def test_interrupted_planning_spoils_no_later_call():
    x, weight, expected = device_case(1, m=200)
    shapes = itertools.cycle(itertools.product(range(8, 41, 8), range(17, 201, 5)))

    def call_at_another_shape():
        n, m = next(shapes)
        return tw.linear(x[:m], weight[:n]), expected[:m, :n]

    with hooks().options(execute=False):
        survives(call_at_another_shape, count=INTERRUPTS // 4)
    for _ in range(40):
        assert_equal(*call_at_another_shape())
