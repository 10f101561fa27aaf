"""With CUDA torch where it runs, as in `make test-all`, and otherwise with stand-ins for its tensors."""

import numpy as np
import pytest
import torch

import tilewright as tw
from emulator import cuda
from emulator.api import hooks
from tests.runtime.support import K, M, N, assert_equal, linear_case
from tilewright.runtime.arrays import foreign

CUDA = torch.device("cuda", 0)
STANDS_IN = hooks() and not torch.cuda.is_available()


class OldTensor(torch.Tensor):
    __dlpack_c_exchange_api__ = None


@pytest.fixture(params=["exchange API", "attributes"])
def kind(request):
    """The type of a CUDA tensor. Each way of reading one runs every test."""
    old = request.param == "attributes"
    if STANDS_IN:
        # Importing it takes a C compiler and the newest torch, which a GPU machine may lack.
        from emulator.frameworks import torch_device

        with torch_device.installed():
            yield torch_device.OldCudaTensor if old else torch_device.CudaTensor
    elif torch.cuda.is_available():
        yield OldTensor if old else torch.Tensor
    else:
        pytest.skip("this build of torch cannot use the GPU")


def to_device(values, kind):
    tensor = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=CUDA)
    cuda.legacy_stream().copy(tensor.data_ptr(), cuda.upload(values), values.nbytes)
    cuda.synchronize()
    return tensor.as_subclass(kind)


def read(tensor, stream=None):
    """Waits for that stream alone."""
    handle = stream.cuda_stream if stream else 0
    return cuda.Stream(handle=handle).read(tensor.data_ptr(), tensor.shape, str(tensor.dtype).split(".")[1])


def operands(kind, **sizes):
    x, weight, expected = linear_case(**sizes)
    return to_device(x, kind), to_device(weight, kind), expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_torch_in_torch_out(kind, dtype):
    for seed in range(3):
        x, weight, expected = operands(kind, dtype=dtype, seed=seed)
        result = tw.linear(x, weight, out_dtype=x.dtype)
        assert isinstance(result, torch.Tensor) and result.device == CUDA and result.is_contiguous()
        assert_equal(read(result), expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_has_the_strides_of_torchs(kind, memory_format):
    host = [torch.ones(shape).to(memory_format=memory_format) for shape in ((2, 8, 5, 6), (16, 8, 3, 3))]
    expected = torch.nn.functional.conv2d(*host)
    x, weight = (
        to_device(np.ones(one.shape, "float16"), kind).as_strided(one.shape, one.stride()).as_subclass(kind)
        for one in host
    )
    for result in (tw.conv2d(x, weight), tw.conv2d(x, weight)):
        assert (result.shape, result.stride()) == (expected.shape, expected.stride())
        assert_equal(read(result), expected.half().numpy())
    assert tw.conv2d(*(one.half() for one in host)).stride() == expected.stride()


def test_views_are_read_in_place(kind):
    x, weight, expected = operands(kind)
    for rows in (slice(0, 8), slice(3, 11), slice(0, 16, 2)):
        result = tw.matmul(x[rows].as_subclass(kind), weight.T.as_subclass(kind))
        assert_equal(read(result), expected[rows])


def test_a_repeat_call_takes_no_slow_path(kind, monkeypatch):
    x, weight, expected = operands(kind)
    out = to_device(np.zeros_like(expected), kind)
    tw.linear(x, weight, out=out)
    borrowed, borrow = [], foreign.borrow
    monkeypatch.setattr(foreign, "borrow", lambda *given: borrowed.append(given[0]) or borrow(*given))
    assert tw.linear(x, weight, out=out) is out
    assert borrowed == []
    assert_equal(read(out), expected)


def test_a_parameter_is_an_operand(kind):
    x, weight, expected = operands(kind)
    weight = weight.requires_grad_() if STANDS_IN else torch.nn.Parameter(weight)
    for _ in range(2):
        result = tw.linear(x, weight)
        assert not result.requires_grad
        assert_equal(read(result), expected)


def test_a_lazily_negated_tensor_is_refused_even_once_its_signature_is_cached(kind):
    x, weight, _ = operands(kind)
    tw.linear(x, weight)
    with pytest.raises(tw.UnsupportedError, match="x is lazily negated"):
        tw.linear(x._neg_view().as_subclass(kind), weight)


def test_a_misaligned_tensor_does_not_take_an_aligned_ones_plan(kind):
    wide, weight = to_device(np.ones((M, K + 8), np.float16), kind), operands(kind)[1]
    plan = tw.plan(tw.linear, wide[:, :K].as_subclass(kind), weight)
    plan(wide[:, 8:].as_subclass(kind), weight)
    with pytest.raises(tw.ShapeError, match="aligned to 2 bytes"):
        plan(wide[:, 1 : K + 1].as_subclass(kind), weight)


def test_a_host_tensor_does_not_take_a_device_tensors_plan(kind):
    x, weight, _ = operands(kind)
    tw.linear(x, weight)
    with pytest.raises(tw.ShapeError, match="x is on the host and weight is on device 0"):
        tw.linear(torch.ones(M, K, dtype=torch.float16), weight)


def test_an_empty_result(kind):
    x, weight, _ = operands(kind)
    assert tw.linear(x[:0].as_subclass(kind), weight).shape == (0, N)


@pytest.mark.parametrize("way", ["current", "given", "given over another"])
def test_each_call_runs_and_allocates_on_its_own_stream(kind, way):
    x, weight = (to_device(np.ones((rows, K), np.float16), kind) for rows in (M, N))
    default, first, second = torch.cuda.default_stream(0), torch.cuda.Stream(), torch.cuda.Stream()
    for value, stream in enumerate((first, second, default), start=2):
        cuda.Stream(handle=stream.cuda_stream).fill(x.data_ptr(), M * K, value)
        current = {"current": stream, "given": default, "given over another": torch.cuda.Stream()}[way]
        with torch.cuda.stream(current):
            result = tw.linear(x, weight, stream=None if way == "current" else stream)
            assert torch.cuda.current_stream(0).cuda_stream == current.cuda_stream
        assert (read(result, stream) == value * K).all()
        assert not STANDS_IN or result.allocated_for == stream.cuda_stream


def test_a_tensor_beside_a_torch_tensor_outlives_the_launch(kind):
    x, weight, expected = linear_case()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        result = tw.linear(tw.asarray(x), to_device(weight, kind))
    cuda.legacy_stream().synchronize()
    assert isinstance(result, torch.Tensor)
    assert_equal(read(result, stream), expected)


def test_asarray_is_a_view_that_has_waited_for_the_current_stream(kind):
    tensor, stream = to_device(np.zeros((M, K), np.float16), kind), torch.cuda.Stream()
    cuda.Stream(handle=stream.cuda_stream).fill(tensor.data_ptr(), M * K, 5)
    with torch.cuda.stream(stream):
        view = tw.asarray(tensor)
    assert view.__cuda_array_interface__["data"][0] == tensor.data_ptr()
    assert (read(tensor) == 5).all()


def test_a_call_is_captured_from_the_current_stream(kind):
    x, weight = (to_device(np.ones((rows, K), np.float16), kind) for rows in (M + 1, N))
    stream = torch.cuda.Stream()
    raw = cuda.Stream(handle=stream.cuda_stream)
    if STANDS_IN:
        with torch.cuda.stream(stream), raw.capture() as replay:
            result = tw.linear(x, weight)
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            result = tw.linear(x, weight)
        replay = graph.replay
    for value in (2, 3):
        raw.fill(x.data_ptr(), x.numel(), value)
        with torch.cuda.stream(stream):
            replay()
        assert (read(result, stream) == value * K).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA torch")
@pytest.mark.parametrize("protocol", [torch.from_dlpack, lambda array: torch.as_tensor(array, device=CUDA)])
def test_cuda_torch_consumes_a_result(protocol):
    x, weight, expected = linear_case()
    assert_equal(protocol(tw.linear(tw.asarray(x), tw.asarray(weight)).T).cpu().numpy(), expected.T)


def test_further_results_are_torchs_too(kind):
    q = to_device(np.zeros((3, 64), np.float16), kind)
    for _ in range(2):
        out, lse = tw.attention(q, q, q, causal=True, return_lse=True)
        assert isinstance(out, torch.Tensor) and isinstance(lse, torch.Tensor)
        np.testing.assert_allclose(read(lse), np.log([1, 2, 3]), atol=1e-6)


def test_a_new_size_in_a_seen_range_is_not_planned(kind, monkeypatch):
    x, weight, expected = operands(kind, m=96)
    tw.linear(x[:90].as_subclass(kind), weight)
    monkeypatch.delattr("tilewright.runtime.dispatch.plan_for_range")
    for m in (81, 96, 81):
        assert_equal(read(tw.linear(x[:m].as_subclass(kind), weight)), expected[:m])
