"""What torch.compile makes of a router's choice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.measure.peers import Allocated
from tilewright.measure.peers._compiled import compiled_once
from tilewright.ops.topk_routing.samples import RoutingRow


def _route(row: RoutingRow, logits: Any, bias: Any) -> tuple[Any, Any]:
    scores = logits.float().softmax(-1) if row.score == "softmax" else logits.float().sigmoid()
    keys = scores if bias is None else scores + bias
    if row.top_groups < row.groups:
        by_group = keys.unflatten(1, (row.groups, -1))
        worth = by_group.topk(2).values.sum(-1)
        is_kept = torch.zeros_like(worth, dtype=torch.bool).scatter(
            1, worth.topk(row.top_groups).indices, True
        )
        keys = torch.where(is_kept[..., None], by_group, -torch.inf).flatten(1)
    ids = keys.topk(row.top_k).indices
    weights = scores.gather(1, ids)
    return ids.int(), weights / weights.sum(-1, keepdim=True) if row.normalize else weights


def inductor(row: RoutingRow, logits: Any, bias: Any, out: Any) -> Callable[[], Any]:
    route = compiled_once(_route, row)
    return lambda: Allocated(route(row, logits, bias))


PEERS = {"torch.compile": inductor}
