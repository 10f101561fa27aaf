"""Other arrays beside torch's, in its captures, on its side streams and on a second GPU."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
import torch

import tilewright as tw
from emulator import cuda
from emulator.api import hooks
from tests.runtime.resources.interrupts import interrupt_repeatedly
from tests.runtime.support import DLPackArray, K, M, N

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def full(value, *shape, device="cuda"):
    return torch.full(shape, value, dtype=torch.float16, device=device)


class OnAnotherStream(DLPackArray):
    """A producer whose own stream is outside the capture."""

    def __dlpack__(self, **wishes):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return super().__dlpack__(**wishes)


@pytest.mark.parametrize("viewed", [False, True])
@pytest.mark.parametrize("wrap", [DLPackArray, OnAnotherStream, lambda tensor: tensor])
def test_any_array_may_be_taken_inside_a_capture(wrap, viewed):
    x, weight, graph = full(0, M, K), full(1, N, K), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tw.linear(tw.asarray(wrap(x)) if viewed else wrap(x), weight)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert (result.cpu() == value * K).all()


def test_a_call_that_the_graph_would_miss_is_refused():
    tensors, graph = (full(1, M, K), full(1, N, K), full(0, M, N)), torch.cuda.CUDAGraph()
    x, weight, out = map(DLPackArray, tensors)
    with torch.cuda.graph(graph):
        with pytest.raises(tw.UnsupportedError, match="pass the captured stream as stream="):
            tw.linear(x, weight, out=out)
        tw.linear(x, weight, out=out, stream=torch.cuda.current_stream())
    assert (out.tensor.cpu() == 0).all()
    graph.replay()
    assert (out.tensor.cpu() == K).all()


@pytest.mark.parametrize("on_default_stream", [False, True])
@pytest.mark.parametrize("protocol", [torch.from_dlpack, lambda array: torch.as_tensor(array, device="cuda")])
def test_a_result_is_ready_on_the_side_stream_that_takes_it(protocol, on_default_stream):
    x, out = tw.asarray(np.ones((M, K), np.float16)), tw.zeros((M, M), "float16")
    producer, consumer = None if on_default_stream else torch.cuda.Stream(), torch.cuda.Stream()
    result = tw.linear(x, x, out=out, stream=producer)
    with torch.cuda.stream(consumer):
        assert (protocol(result).cpu() == 64).all()


@pytest.mark.parametrize("protocol", [torch.from_dlpack, lambda array: torch.as_tensor(array, device="cuda")])
def test_a_result_that_torch_drops_outlasts_the_work_on_its_side_stream(protocol):
    x, copy, consumer = tw.asarray(np.ones((M, K), np.float16)), full(0, M, M), torch.cuda.Stream()
    with torch.cuda.stream(consumer):
        taken = protocol(tw.linear(x, x))
        copy.copy_(taken)
    del taken
    tw.linear(x[:, :8], x[:, :8])
    torch.cuda.default_stream().synchronize()
    with torch.cuda.stream(consumer):
        assert (copy.cpu() == K).all()


def call_on_the_second_gpu_alone():
    x = torch.empty(M, K, dtype=torch.float16, device="cuda:1")
    for stream in (cuda.Stream(device=1).handle, None):
        tw.linear(x, x, stream=stream)
    active = ctypes.c_int()
    cuda.call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(ctypes.c_uint()), ctypes.byref(active))
    assert (active.value, torch.cuda.current_device()) == (False, 0)


@needs_two_gpus
def test_a_call_on_the_second_gpu_makes_no_context_on_the_first():
    install = "from emulator.frameworks import cuda_torch; cuda_torch.install(); " if hooks() else ""
    program = f"{install}import {__name__} as test; test.call_on_the_second_gpu_alone()"
    subprocess.run([sys.executable, "-c", program], check=True)


@needs_two_gpus
def test_an_interrupt_leaves_torchs_device_and_streams_alone(emulator):
    x, side = full(1, M, K, device="cuda:1"), torch.cuda.Stream(1)

    def state():
        return torch.cuda.current_device(), torch.cuda.current_stream(1), torch.cuda.memory_allocated(1)

    def is_as_before():
        assert state() == before

    before = state()
    with emulator.options(execute=False):
        interrupt_repeatedly(lambda: tw.linear(x, x, stream=side), is_as_before)
