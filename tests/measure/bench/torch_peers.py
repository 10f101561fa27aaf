"""Runs torch's peers on CPU copies of a case's operands, and names each whose result is the op's."""

import numpy as np
import torch

from tilewright import registry
from tilewright.measure import peers
from tilewright.measure.bench.rivals import typed
from tilewright.measure.bench.worker import PEER_TOLERANCE
from tilewright.measure.case import Case
from tilewright.runtime.arrays import ndarrays
from tilewright.runtime.cuda.device import get_device

ROWS = [
    ("matmul", "m=5 n=24 k=16"),
    ("matmul", "m=5 n=24 k=16 batch=3 layout=tn dtype=float16"),
    ("scaled_matmul", "m=16 n=32 k=64"),
    ("attention", "dtype=float16 heads_q=4 heads_kv=2 seq_q=9 seq_k=9 head_dim=64 causal=true"),
    ("attention", "dtype=float16 heads_q=4 heads_kv=2 seq_q=1 seq_k=9 head_dim=64 causal=true"),
    ("attention", "dtype=float16 heads_q=2 seq_q=3 seq_k=9 head_dim=64 causal=true"),
    (
        "conv2d",
        "height=6 width=9 in_channels=8 out_channels=16 filter=3 filter_width=2 stride=2 padding_width=1",
    ),
    ("add", "m=5 n=24"),
    ("grouped_matmul", "tokens=9 top_k=2 experts=4 n=16 k=32"),
    ("grouped_matmul", "tokens=2 experts=4 n=16 k=32 layout=nn"),
]


def on_host(layout, tensor=None):
    raw = torch.zeros(layout.span[1], dtype=torch.uint8)
    if tensor is not None:
        ndarrays.view(raw.data_ptr(), layout)[...] = tensor.numpy()
    return typed(raw, layout)


def main():
    for op, cells in ((op, cells) for op, cells in ROWS if op in registry.workload_samples()):
        row = registry.workload_samples()[op].row.parse(dict(word.split("=") for word in cells.split()))
        case = Case(row.call(), get_device(0), "normal")
        whole = (slice(None),) * len(case.out.layout.shape)
        expected = registry.workload_samples()[op].reference(case.call, case.operands, whole).values
        operands = [None if one is None else on_host(one._layout, one) for one in case.operands]
        for name, peer in peers.of(op).items():
            if "Triton" not in name and name != "SDPA cuDNN":
                out = on_host(case.out.layout)
                if isinstance(returned := peer(row, *operands, out)(), peers.Allocated):
                    out = returned.result
                error = np.abs(out.double().numpy() - expected).max()
                assert error < PEER_TOLERANCE * np.abs(expected).max(), (name, cells)
                print(name)


if __name__ == "__main__":
    main()
