"""A jagged tensor keeps all its sequences' rows in one plain tensor, which an op on rows can take whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import ShapeError, UnsupportedError


def is_jagged(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.jagged


def on_values(
    name: str, operands: dict[str, Any], by_row: tuple[str, ...], run: Callable[[tuple[Any, ...]], Tensor]
) -> Tensor:
    """`by_row` names the operands that have a row for each of the result's, which is jagged as they are."""
    for operand, tensor in operands.items():
        if is_jagged(tensor) and operand not in by_row:
            raise UnsupportedError(
                f"{operand} is jagged; tilewright.torch.{name} needs a strided tensor there"
            )
    rows = {operand: operands[operand] for operand in by_row if operands.get(operand) is not None}
    x = rows[by_row[0]]
    if not all(is_jagged(one) and one.shape[:-1] == x.shape[:-1] for one in rows.values()):
        shapes = " and ".join(f"{operand} is {tuple(one.shape)}" for operand, one in rows.items())
        raise ShapeError(f"{shapes}; they must be jagged alike, with the same offsets")
    if x._ragged_idx == x.dim() - 1:
        raise ShapeError(f"{by_row[0]} is {tuple(x.shape)}; its last axis must not be the jagged one")
    values = run(tuple(one.values() if operand in rows else one for operand, one in operands.items()))
    # Attention would wait for the GPU to find the extreme lengths again.
    return torch.nested.nested_tensor_from_jagged(
        values, x.offsets(), x.lengths(), x._ragged_idx, x._maybe_min_seqlen, x._maybe_max_seqlen
    )
