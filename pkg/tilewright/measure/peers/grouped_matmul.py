"""torch's grouped matmul. It takes sorted rows, so sorting them and putting them back is part of its time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.measure.peers import Allocated, decline_if
from tilewright.ops.grouped_matmul.samples import GroupedMatmulRow


def grouped_mm(row: GroupedMatmulRow, x: Any, weights: Any, *others: Any) -> Callable[[], Any]:
    decline_if(bias=row.bias, form=row.form == "moe")
    expert_ids, offsets, _, out = others
    if row.form == "offsets":
        return lambda: Allocated(torch.nn.functional.grouped_mm(x, weights.mT, offs=offsets))
    experts = torch.arange(row.experts, dtype=expert_ids.dtype, device=x.device)
    rows = x.view(-1, row.k)

    def call() -> None:
        sorted_ids, order = expert_ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
        gathered = rows[order if row.form == "per_choice" else order // row.top_k]
        products = torch.nn.functional.grouped_mm(gathered, weights.mT, offs=ends)
        out.view(-1, row.n).index_copy_(0, order, products)

    return call


PEERS = {"torch.grouped_mm": grouped_mm}
