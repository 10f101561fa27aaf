"""torch's grouped matmul. It takes sorted rows, so sorting them and putting them back is part of its time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.ops.grouped_matmul.samples import GroupedMatmulRow


def grouped_mm(
    row: GroupedMatmulRow, x: Any, weights: Any, expert_ids: Any, offsets: None, bias: None, out: Any
) -> Callable[[], Any]:
    experts = torch.arange(row.experts, dtype=expert_ids.dtype, device=x.device)

    def call() -> None:
        sorted_ids, order = expert_ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        products = torch.nn.functional.grouped_mm(x[order // row.top_k], weights.mT, offs=ends)
        out.view(-1, row.n).index_copy_(0, order, products)

    return call


PEERS = {"torch.grouped_mm": grouped_mm}
