"""Our ops among torch's streams, its caching allocator and its graphs."""

from unittest import mock

import pytest
import torch

import tilewright as tw
import tilewright.torch as twt

M, N, K = 24, 40, 64


def full(value, *shape, device="cuda"):
    return torch.full(shape, value, dtype=torch.float16, device=device)


@pytest.fixture(params=["plain", "op", "dispatcher"])
def linear(request):
    def through_dispatcher(x, weight):
        return torch.ops.tilewright.linear(x, weight, None, None, None, "strict")

    return {"plain": tw.linear, "op": twt.linear, "dispatcher": through_dispatcher}[request.param]


def test_a_result_is_torchs_own(linear):
    x, weight = full(2, M, K), full(1, N, K)
    before = torch.cuda.memory_allocated()
    result = linear(x, weight)
    assert torch.cuda.memory_allocated() >= before + result.nbytes
    assert type(result) is torch.Tensor and result.device == x.device
    assert (result.cpu() == 2 * K).all()


def test_a_call_follows_the_current_stream(linear):
    """The emulator runs the copy only for those who wait for its stream."""
    x, threes, weight, side = full(1, M, K), full(3, M, K), full(1, N, K), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert (linear(x.copy_(threes), weight).cpu() == 3 * K).all()


def test_a_backward_pass_follows_the_stream_of_its_forward_pass():
    x, weight, side = full(2, M, K).requires_grad_(), full(1, N, K).requires_grad_(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        loss = twt.linear(x, weight).float().sum()
    torch.cuda.current_stream().wait_stream(side)
    loss.backward()
    assert (x.grad.cpu() == N).all() and (weight.grad.cpu() == 2 * M).all()


def test_a_graph_is_replayed_on_new_values(linear):
    """The first call, which loads the kernel, is made inside the capture."""
    x, first, second, graph = full(0, M, K), full(1, K, K), full(0.25, N, K), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = linear(linear(x, first), second)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert (result.cpu() == value * K * K / 4).all()


def test_a_graph_keeps_its_workspace():
    """One query over many keys is split among blocks, which meet in a workspace."""
    q, k, graph = full(0, 1, 1, 64), full(0, 1, 2048, 64), torch.cuda.CUDAGraph()
    v = torch.ones_like(k)
    with torch.cuda.graph(graph):
        result = twt.attention(q, k, v)
    others = [full(7, 256) for _ in range(16)]
    graph.replay()
    assert (result.cpu() == 1).all() and all((other.cpu() == 7).all() for other in others)


def test_a_training_step_is_captured():
    x, weight = full(1, M, K).requires_grad_(), full(1, N, K).requires_grad_()
    gradient, graph = full(1, M, N), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        of_x, of_weight = torch.autograd.grad(twt.linear(x, weight), (x, weight), gradient)
    gradient.fill_(2)
    graph.replay()
    assert (of_x.cpu() == 2 * N).all() and (of_weight.cpu() == 2 * M).all()


def test_a_second_gpu_leaves_the_first_current(linear):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, as the emulator has")
    result = linear(full(2, M, K, device="cuda:1"), full(1, N, K, device="cuda:1"))
    assert result.device.index == 1 and torch.cuda.current_device() == 0
    assert (result.cpu() == 2 * K).all()


def test_torch_func_and_autocast():
    def loss(weight, x):
        with torch.autocast("cuda", torch.float16):
            return twt.linear(x, weight).float().sum()

    by_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(
        full(1, N, K).float(), full(2, 3, M, K).float()
    )
    assert (
        by_sample.shape == (3, N, K) and by_sample.dtype == torch.float32 and (by_sample.cpu() == 2 * M).all()
    )


def test_inductor_puts_fp8_and_a_residual_in_one_cuda_graph():
    def layer(x, weight, scale):
        hidden = twt.scaled_matmul(x.to(weight.dtype), weight.T, scale, scale, out_dtype=torch.float16)
        return twt.linear(hidden, weight.half(), residual=x, config=tw.Config(batch_invariant=True))

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    weight, scale, graph = full(1, K, K).to(torch.float8_e4m3fn), full(0.25, 1).float(), torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        for value in (1, 2, 4):
            assert (compiled(full(value, M, K), weight, scale).cpu() == value * (K * K / 16 + 1)).all()
    assert replay.call_count == 2
