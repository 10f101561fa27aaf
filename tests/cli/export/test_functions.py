"""Exported functions, called in this process."""

import ctypes
import threading

import numpy as np
import pytest

import tilewright as tw
from tests.cli.export.exporting import Exported
from tilewright import registry
from tilewright.cli._functions import functions_of
from tilewright.hardware import GPUS
from tilewright.measure import workload
from tilewright.measure.case import Case, Guarded
from tilewright.runtime import archive
from tilewright.runtime._launcher import ffi
from tilewright.runtime._repeat import resize
from tilewright.runtime.launch_plan import make_plan
from tilewright.runtime.plan_image import PlanImage

BAD_SIZE, BAD_POINTER, WRONG_GPU, DRIVER_FAILED = range(1, 5)

# What the decoder layer lacks. After a bar come the row's options.
ROWS = [
    "add m=40 n=24 padded=all",
    "attention dtype=bfloat16 heads_q=2 seq_q=40 seq_k=40 head_dim=64 causal=1 lse=1 softcap=1 | softcap=2",
    "attention dtype=bfloat16 batch=19 heads_q=2 seq_q=1 seq_k=600 head_dim=64 kv_end=1",
    "attention dtype=bfloat16 batch=2 heads_q=2 seq_q=40 seq_k=40 head_dim=64 varlen=1",
    "attention dtype=bfloat16 heads_q=4 heads_kv=1 seq_q=3 seq_k=64 head_dim=576 head_dim_v=512 page_size=16",
    "conv2d batch=19 height=5 width=5 in_channels=64 out_channels=16 filter=3 bias=1",
    "gated_linear m=40 n=32 k=128 weights=nvfp4 | gate=nvfp4_32x128_g16+row_factors x_stride=136",
    "grouped_matmul tokens=40 top_k=2 experts=4 n=32 k=64 form=offsets",
    "grouped_matmul tokens=20 top_k=2 experts=4 n=64 k=128 form=moe weights=mxfp4 limit=1 | limit=0.5",
    "matmul m=40 n=24 k=2048 layout=tn padded=all",
    "matmul m=40 n=24 k=32 layout=tn batch=2 bias=1 activation=gelu",
    "rms_norm m=40 n=72 | weight_offset=1 eps=0.5 out_stride=80",
    "rope tokens=40 heads_q=2 heads_kv=1 head_dim=64 qk_norm=1 positions=50 | eps=0.5",
    "scaled_matmul m=40 n=32 k=256 scales=block",
    "topk_routing tokens=40 experts=16 top_k=2 score=sigmoid bias=1 | scale=2.5",
]


def as_workload(text):
    row, _, options = text.partition("|")
    op, *cells = row.split()
    columns = {"name": "f", "op": op, "options": options} | dict(cell.split("=") for cell in cells)
    return f"{','.join(columns)}\n{','.join(columns.values())}\n"


def function_of(text, folder):
    (folder / "my.csv").write_text(as_workload(text))
    (function,) = functions_of(workload.read([folder / "my.csv"]), "tw_my", print)
    return function


def test_the_rows_cover_every_op():
    assert {row.split()[0] for row in ROWS} == set(registry.workload_samples())


@pytest.mark.parametrize("text", ROWS)
def test_every_count_gets_the_plan_that_python_would_make(text, tmp_path):
    function, made = function_of(text, tmp_path), archive.Archive(GPUS["h100"])
    ranges = made._cover(function.call, function.most_tokens)
    for tokens in range(min(15, function.most_tokens), function.most_tokens + 1, 2):
        plan = make_plan(function.call(tokens), made.gpu)
        kernels = [ffi.cast("CUkernel", made.kernels[launch.cubin]) for launch in plan.launches]
        served = {
            image: one.workspace_bytes
            for one in ranges
            if one.first <= tokens <= one.last
            and (
                image := resize(one.image, one.program, np.int64(tokens).tobytes())
                if one.program
                else one.image
            )
        }
        assert list(served) == [bytes(PlanImage(plan, kernels, True, False))]
        assert min(served.values()) >= plan.workspace_bytes


@pytest.mark.exhaustive
@pytest.mark.parametrize("text", ROWS)
def test_every_op_gives_the_right_answer_and_pythons_bits(text, device, tmp_path):
    function, exported = function_of(text, tmp_path), Exported(as_workload(text), tmp_path, device)
    for tokens in {1, function.most_tokens // 2, function.most_tokens}:
        call = function.call(tokens)
        case = Case(call, device, "normal")
        case.attempt(None)
        expected = [one.numpy() for one in case._returned] or [case.out.read()]
        case.reset()

        results = [case.out, *(Guarded(layout, device) for layout in call.lower().results[1:])]
        given = dict(zip(call.op.operands, case.operands, strict=True))
        given |= zip(call.op.result_names(call.options), (one.tensor for one in results), strict=False)
        for one in results[1:]:
            one.poison()
        nbytes = exported.workspace("f", tokens)
        workspace = tw.empty(nbytes, "uint8", device.ordinal)
        pointers = [getattr(one := given[name], "_data", one)._address for name, *_ in function.parameters]
        assert exported("f", tokens, *pointers, workspace._address, nbytes, 0) == (0, "")
        assert [one.read().tobytes() for one in results] == [one.tobytes() for one in expected]


WORKLOAD = """name,op,dtype,m,n,tokens,heads_q,heads_kv,head_dim,positions,experts,top_k,k,options
sum,add,bfloat16,40,256
turn,rope,bfloat16,,,40,4,2,64,128,,,,q_stride=512 k_stride=512
experts,grouped_matmul,bfloat16,,256,40,,,,,8,2,256
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    from tilewright.runtime.cuda.device import get_device

    return Exported(WORKLOAD, tmp_path_factory.mktemp("export"), get_device(0))


@pytest.fixture
def memory():
    """The addresses of five arrays of 1 MiB."""
    arrays = tw.zeros((5, 1 << 20), "uint8")
    yield [arrays._address + (index << 20) for index in range(5)]
    arrays.numpy()


def test_a_wrong_call_is_refused_before_any_launch(exported, memory, emulator):
    a, b, c, d, e = memory
    needed = exported.workspace("experts", 40)
    refusals = {
        ("sum", 41, a, b, c): (BAD_SIZE, "tokens is 41; it must be from 0 to 40"),
        ("sum", -1, a, b, c): (BAD_SIZE, "tokens is -1; it must be from 0 to 40"),
        ("sum", 4, a, b + 2, c): (BAD_POINTER, f"b is {b + 2:#x}; it must be aligned to 16 bytes"),
        ("sum", 4, a, b, 0): (BAD_POINTER, "out is null"),
        ("sum", 4, a, b, b + 16): (BAD_POINTER, "out overlaps b; it needs memory of its own"),
        # q has 512 bytes of each 1024, and k has 256.
        ("turn", 4, a, a + 496, b, c): (BAD_POINTER, "q overlaps k; it needs memory of its own"),
        ("turn", 4, a, a + 784, b, c): (BAD_POINTER, "q overlaps k; it needs memory of its own"),
    }
    for (name, *words), (status, message) in refusals.items():
        assert exported(name, *words, 0, 0, 0) == (status, f"tw_my_{name}: {message}")
    small = (BAD_SIZE, f"tw_my_experts: workspace_bytes is {needed - 1}; this call needs {needed}")
    assert exported("experts", 40, a, b, c, d, e, needed - 1, 0) == small
    assert exported("experts", 40, a, b, c, d, 0, needed, 0) == (
        BAD_POINTER,
        "tw_my_experts: workspace is null",
    )
    assert exported("experts", 40, a, b, c, d, e + 8, needed, 0)[0] == BAD_POINTER
    assert exported("sum_workspace", 41, ctypes.addressof(nbytes := ctypes.c_size_t(7)))[0] == BAD_SIZE
    assert exported("sum_workspace", 4, 0)[0] == BAD_POINTER and nbytes.value == 0
    assert exported("sum", 0, 0, 0, 0, 0, 0, 0) == (0, "")
    assert emulator.take_launches() == []

    assert exported("turn", 4, a + 256, a, b, c, 0, 0, 0) == (0, "")
    assert exported("experts", 40, a, b, c, d, e, needed, 0) == (0, "")
    assert len(emulator.take_launches()) >= 2


def test_the_stream_decides_the_gpu_and_each_thread_has_its_message(exported, memory, emulator):
    from tilewright.runtime.cuda import driver
    from tilewright.runtime.cuda.device import get_device

    streams, outcomes = [], []
    for ordinal in (0, 1):
        with get_device(ordinal).current():
            streams.append(int(ffi.cast("uintptr_t", driver.query("cuStreamCreate", "CUstream", 0))))
    assert exported("sum", 41, *[0] * 6)[0] == BAD_SIZE

    def call_with_no_context():
        outcomes.extend(exported.call("sum", 4, *memory[:3], 0, 0, one) for one in (*streams, 0))
        outcomes.extend(exported.call("load", one) for one in streams)

    thread = threading.Thread(target=call_with_no_context)
    thread.start()
    thread.join()
    assert [status for status, _ in outcomes] == [0, WRONG_GPU, DRIVER_FAILED, 0, WRONG_GPU]
    assert "this thread has no context: call cudaSetDevice" in outcomes[2][1]
    assert b"tokens is 41" in exported.library.tw_my_message()
    assert [launch.programmatic for launch in emulator.take_launches()] == [True]
