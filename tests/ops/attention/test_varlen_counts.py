"""What ragged batches, pages and the other head sizes read and issue, as the emulator counts it."""

import numpy as np
import pytest

import tilewright as tw
from emulator.api import environment, hooks
from tests.ops.attention.test_attention_counts import TUNED_GPUS, planned
from tests.ops.support import put
from tests.ops.test_workload import busiest_over_mean
from tests.runtime.support import run_python
from tilewright.hardware import GPUS
from tilewright.measure import workload
from tilewright.runtime.cuda.device import get_device


def main_launch(emulator, op, *operands, **options):
    with emulator.options(checks="off"):
        op(*operands, **options)
    return next(one for one in emulator.take_launches() if not one.kernel.endswith("prepare"))


def paged_lengths(device, lengths, page, queries=1):
    pages = -(-np.array(lengths) // page)
    table = np.full((len(lengths), pages.max()), -1)
    table[np.arange(pages.max()) < pages[:, None]] = np.random.default_rng(0).permutation(pages.sum())
    arrays = {
        "cu_seqlens_q": queries * np.arange(len(lengths) + 1),
        "seqlens_k": lengths,
        "page_table": table,
    }
    return int(pages.sum()), {name: put(values, device, "int32") for name, values in arrays.items()}


def check_ragged_decode(form, longest, others, batch):
    device, lengths = get_device(0), [others] * (batch - 1)
    lengths.insert(batch // 3, longest)
    if form == "kv_end":
        q, k = tw.zeros((batch, 32, 1, 128), "bfloat16"), tw.zeros((1, 8, longest, 128), "bfloat16")
        launch = main_launch(hooks(), tw.attention, q, k, k, kv_end=put(lengths, device, "int32"))
    else:
        pages, indices = paged_lengths(device, lengths, 16)
        q, (k, v) = tw.zeros((batch, 32, 128), "bfloat16"), tw.zeros((2, pages, 16, 8, 128), "bfloat16")
        launch = main_launch(hooks(), tw.varlen_attention, q, k, v, **indices, causal=True)
    busiest = busiest_over_mean(launch.global_bytes_read_by_block, device.gpu.sms)
    passes = launch.global_bytes_read / (sum(lengths) * 8 * 2 * 128 * 2)
    print(f"{launch.kernel}: busiest SM over the mean {busiest:.3f}, bytes over the cache's {passes:.3f}")
    # The rest is queries, and entries of the page table, which count once for each lane that reads them.
    assert busiest <= 1.2 and 1 <= passes <= 1.2


def check_mla(heads, lengths):
    device = get_device(0)
    pages, indices = paged_lengths(device, lengths, 64)
    q, cache = tw.zeros((len(lengths), heads, 576), "bfloat16"), tw.zeros((pages, 64, 1, 576), "bfloat16")
    launch = main_launch(hooks(), tw.varlen_attention, q, cache, cache[..., :512], **indices)
    busiest = busiest_over_mean(launch.global_bytes_read_by_block, device.gpu.sms)
    passes = launch.global_bytes_read / (sum(lengths) * 576 * 2)
    partials = launch.global_bytes_written / (sum(lengths) * 576 * 2)
    print(f"{launch.kernel}: busiest SM {busiest:.3f}, bytes read {passes:.3f} and written {partials:.3f}")
    # Each split reads its queries again. Reading V apart from K would make it 1.89.
    assert busiest <= 1.2 and 1 <= passes <= 1.4 and launch.tensor_flops
    assert partials <= (0.5 if len(set(lengths)) > 1 else 0.2)


def on_whole_gpu(gpu, check, *arguments):
    code = f"import {__name__} as tests; tests.{check.__name__}(*{arguments!r})"
    print(run_python("-c", code, env=environment(gpus=gpu)).stdout)


def gpus(*quick):
    return [pytest.param(gpu, marks=[] if gpu in quick else [pytest.mark.exhaustive]) for gpu in TUNED_GPUS]


@pytest.mark.parametrize("gpu", gpus("h100"))
@pytest.mark.parametrize("form", ["kv_end", "pages"])
@pytest.mark.parametrize(
    "sizes", [(8192, 128, 32), pytest.param((32768, 256, 64), marks=pytest.mark.exhaustive)], ids=str
)
def test_one_long_sequence_among_short_ones_is_read_once_and_evenly(gpu, form, sizes):
    on_whole_gpu(gpu, check_ragged_decode, form, *sizes)


@pytest.mark.parametrize("gpu", gpus("h100"))
@pytest.mark.parametrize(
    "lengths",
    [pytest.param([65536, *[1024] * 31], marks=pytest.mark.exhaustive), [4096] * 16],
    ids=["ragged", "even"],
)
def test_mlas_cache_is_read_once_and_evenly(gpu, lengths):
    on_whole_gpu(gpu, check_mla, 16, lengths)


@pytest.mark.parametrize("dims", [(96, 96), (192, 128)], ids=str)
def test_heads_of_96_and_192_issue_no_padded_mmas(device, emulator, dims):
    q, v = (tw.zeros((device.gpu.sms, 768, dim), "bfloat16", device.ordinal) for dim in dims)
    launch = main_launch(emulator, tw.attention, q[:, :256], q, v)
    assert launch.tensor_flops == 2 * device.gpu.sms * 256 * 768 * sum(dims)


@pytest.mark.parametrize("gpu", TUNED_GPUS)
def test_workspace_does_not_grow_with_the_lengths(gpu):
    def workspace(batch, queries, keys):
        sizes = f"batch={batch} seq_q={queries} seq_k={keys}"
        entry = workload.parse_row(
            f"attention dtype=bfloat16 heads_q=32 heads_kv=8 head_dim=128 page_size=16 pages=4096 {sizes}"
        )
        return planned(entry.problems[0], GPUS[gpu])[1]

    assert workspace(64, 1 << 20, 1 << 24) == workspace(64, 1 << 18, 1 << 20) <= 400_000 * GPUS[gpu].sms
    assert workspace(4160, 1 << 20, 1 << 17) <= workspace(64, 1 << 20, 1 << 17) + 4096 * 128
