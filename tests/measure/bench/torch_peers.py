"""Runs the peers on CPU copies of a case's operands, where each must decline a row or get it right."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch

from tests.measure.bench import absent_peers
from tilewright import registry
from tilewright.core.quantized import PackedWeight
from tilewright.measure import peers, workload
from tilewright.measure.bench import rivals
from tilewright.measure.bench.rivals import typed
from tilewright.measure.bench.worker import PEER_TOLERANCE
from tilewright.measure.case import Case
from tilewright.measure.timing import Effort, Rotation, Stream
from tilewright.runtime.arrays import ndarrays
from tilewright.runtime.cuda.device import get_device

FLASH = {"flash-attn 2", "flash-attn 3", "flash-attn 4"}
ATTENDERS = {*FLASH, "FlashInfer", "SDPA flash"}
FUSERS = {"cuBLAS", "torch.compile"}
COMPILED = {"torch.compile"}
ROPE = "rope tokens=5 heads_q=4 heads_kv=2 head_dim=32"
GQA = "attention dtype=float16 batch=2 heads_q=4 heads_kv=2 head_dim=64"
MLA = "attention dtype=float16 batch=2 heads_q=4 heads_kv=1 head_dim=576 head_dim_v=512"
CONV = "conv2d height=6 width=9 in_channels=8 out_channels=16"
EXPERTS = "grouped_matmul tokens=9 top_k=2 experts=4 n=16 k=32"
# Who takes each row. The others decline it.
ROWS = {
    "matmul m=5 n=24 k=16": {"cuBLAS", "DeepGEMM"},
    "matmul m=5 n=24 k=16 batch=3 layout=tn dtype=float16": {"cuBLAS"},
    "matmul m=5 n=24 k=16 bias=true": {"cuBLAS"},
    "matmul m=5 n=24 k=16 bias=true activation=relu": FUSERS,
    "matmul m=5 n=24 k=16 bias=true activation=gelu_tanh": FUSERS,
    "matmul m=5 n=24 k=16 activation=silu": FUSERS,
    "matmul m=5 n=21 k=13 batch=2 bias=true activation=gelu padded=all shared=b": FUSERS,
    "matmul m=5 n=24 k=16 bias=true out_dtype=float32": set(),
    "matmul m=5 n=24 k=16 residual=true": {*FUSERS, "cuBLAS with beta"},
    "matmul m=5 n=24 k=16 batch=2 residual=true": {*FUSERS, "cuBLAS with beta"},
    "matmul m=5 n=24 k=16 bias=true activation=silu residual=true": FUSERS,
    "gated_linear m=5 n=24 k=16": {*FUSERS, "cuBLAS + FlashInfer"},
    "gated_linear m=5 n=24 k=16 activation=gelu_tanh dtype=float16": {*FUSERS, "cuBLAS + FlashInfer"},
    "gated_linear m=5 n=21 k=13 batch=2 activation=none padded=all": FUSERS,
    "scaled_matmul m=16 n=32 k=64 bias=true": {"torch._scaled_mm"},
    "scaled_matmul m=16 n=384 k=256 scales=block": {"DeepGEMM"},
    f"{GQA} seq_q=9 seq_k=9 causal=true": ATTENDERS,
    f"{GQA} seq_q=1 seq_k=21 causal=true": ATTENDERS,
    f"{GQA} seq_q=3 seq_k=9 causal=true": ATTENDERS,
    f"{GQA} seq_q=3 seq_k=9": ATTENDERS,
    f"{GQA} seq_q=3 seq_k=9 causal=true mask_alignment=top_left": {"SDPA flash"},
    f"{GQA} seq_q=1 seq_k=21 causal=true window=3": {*FLASH, "FlashInfer"},
    f"{GQA} seq_q=9 seq_k=9 causal=true window=3 sinks=true": {"flash-attn 4"},
    f"{GQA} seq_q=3 seq_k=9 lse=true kv_end=true": set(),
    f"{GQA} seq_q=9 seq_k=9 window=3 lookahead=2 softcap=true": FLASH,
    f"{GQA} seq_q=9 seq_k=21 causal=true varlen=true": {*FLASH, "FlashInfer"},
    f"{GQA} seq_q=9 seq_k=32 causal=true page_size=8 pages=6": {*FLASH, "FlashInfer"},
    f"{GQA} seq_q=2 seq_k=32 causal=true page_size=8 kv_dtype=fp8": {"FlashInfer"},
    f"{MLA} seq_q=2 seq_k=32 page_size=8": {*FLASH, "FlashInfer"},
    f"{CONV} filter=3 filter_width=2 stride=2 padding_width=1": {"cuDNN"},
    f"{CONV} filter=2 same_padding=true bias=true activation=relu": {"cuDNN"},
    "add m=5 n=24": {"torch.add"},
    "rms_norm m=5 n=24": {*COMPILED, "torch.rms_norm"},
    "rms_norm m=5 n=24 weight_dtype=float32": COMPILED,
    f"{ROPE} qk_norm=true page_size=4": COMPILED,
    f"{ROPE} rotary_dim=16 interleaved=true page_size=4 kv_dtype=fp8": COMPILED,
    "topk_routing tokens=5 experts=16 top_k=3": COMPILED,
    "topk_routing tokens=5 experts=16 top_k=3 score=sigmoid bias=true groups=4 top_groups=2": COMPILED,
    EXPERTS: {"torch.grouped_mm"},
    f"{EXPERTS} layout=nn form=per_choice": {"torch.grouped_mm"},
    f"{EXPERTS} form=offsets": {"torch.grouped_mm"},
    f"{EXPERTS} form=moe": set(),
    "matmul m=5 n=24 k=256 weights=int4": {"torch int4"},
    "matmul m=5 n=24 k=128 weights=int4_zeros group_size=32": {"torch int4"},
    "matmul m=5 n=24 k=128 weights=int4 dtype=float16": set(),
    "matmul m=5 n=24 k=128 weights=mxfp4": set(),
    "gated_linear m=5 n=24 k=128 weights=int4_zeros": {"torch int4"},
    f"{EXPERTS} weights=int4": set(),
}


def on_host(layout, tensor=None):
    raw = torch.zeros(layout.span[1], dtype=torch.uint8)
    if tensor is not None:
        ndarrays.view(raw.data_ptr(), layout)[...] = tensor.numpy()
    return typed(raw, layout)


def operand_on_host(operand):
    if isinstance(operand, PackedWeight):
        return PackedWeight(operand_on_host(operand._data), operand._dtype)
    return None if operand is None else on_host(operand._layout, operand)


def takers(entry):
    case = Case(entry.row.call(), get_device(0), "normal")
    samples, whole = registry.samples_of(entry.op), (slice(None),) * len(case.out.layout.shape)
    has_others = len(case.call.lower().results) + len(case.call.op.mutates) > 1
    expected = [samples.reference(case.call, case.operands, whole)]
    expected += samples.further_references(case.call, case.operands, whole) if has_others else []
    operands = list(map(operand_on_host, case.operands))
    mutated = [x for name, x in case.call.op.arrays(operands, None).items() if name in case.call.op.mutates]
    # These have no way to run on the CPU.
    absent = {"Triton", "SDPA cuDNN", *(["torch._scaled_mm"] if "block" in str(entry) else [])}
    for name, peer in peers.of(entry.op, bool(case.call.packings)).items():
        if name not in absent:
            out = on_host(case.out.layout)
            try:
                call = peer(entry.row, *operands, out)
            except NotImplementedError:
                continue
            results = returned.results if isinstance(returned := call(), peers.Allocated) else [out]
            outputs = [x for x in mutated if x is not None] or results
            for output, (values, _) in zip(outputs, expected, strict=False):
                assert output.shape == values.shape, (name, entry)
                # fp8 keeps three bits of a fraction.
                share = 2**-4 if output.dtype.itemsize == 1 else PEER_TOLERANCE
                assert np.abs(output.double().numpy() - values).max() < share * np.abs(values).max(), (
                    name,
                    entry,
                )
            yield name


def check_graphs():
    """With torch.cuda mocked, a capture runs its calls at once, and a replay does nothing."""
    entry, device = workload.parse_row(f"{CONV} filter=3"), get_device(0)
    with (
        pytest.raises(RuntimeError, match="cannot use this GPU"),
        mock.patch("torch.cuda.is_available", bool),
    ):
        rivals.through_torch(entry, device)["torch"](None, None)

    on_cpu = functools.cache(lambda tensor: None if tensor is None else on_host(tensor._layout, tensor))
    with (
        device.current(),
        mock.patch("torch.cuda", spec=torch.cuda) as cuda,
        mock.patch.object(rivals, "as_torch", on_cpu),
    ):
        rotation, stream = Rotation(entry.row.call(), device, Effort(most_calls=3)), Stream()
        rival, out = rivals.through_torch(entry, device)["cuDNN"], on_cpu(rotation.case.out.tensor).zero_()
        with mock.patch("torch.nn.functional.conv2d", wraps=torch.nn.functional.conv2d) as conv2d:
            rival(rotation, stream).replay()
        assert conv2d.call_count == 1 + 3
        assert torch.equal(out, torch.nn.functional.conv2d(*map(on_cpu, rotation.case.operands)))
        assert [call[0] for call in cuda.CUDAGraph().method_calls] == [
            "capture_begin",
            "capture_end",
            "replay",
        ]
        cuda.ExternalStream.assert_called_once_with(stream.handle)

        cuda.CUDAGraph().capture_end.side_effect = RuntimeError("invalidated")
        with pytest.raises(rivals.BrokenCapture, match="invalidated"):
            rival(rotation, stream)


def main():
    check_graphs()
    absent_peers.install()
    # Dynamo traces each layer whole. Inductor would spend minutes on C++ for the CPU.
    compile_ = torch.compile
    torch.compile = lambda layer, mode, **options: compile_(layer, backend="eager", **options)
    for row, names in ROWS.items():
        assert (found := set(takers(workload.parse_row(row)))) == names, (row, found)
    print(len(ROWS), "rows")


if __name__ == "__main__":
    main()
