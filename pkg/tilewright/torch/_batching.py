"""torch.vmap of an op: one call that takes the mapped axis as more rows or batches, or a call for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from tilewright.torch._schema import Arguments, Schema


class Batch(NamedTuple):
    """A call whose `mapped` operands have one more axis, of this `size`, in front."""

    op: Any
    call: Arguments
    mapped: set[str]
    size: int

    def stacked(self, *names: str) -> dict[str, Tensor]:
        """Those that are given, each with that axis. Repeating one that lacks it copies nothing."""
        given = {name: self.call[name] for name in names if self.call.get(name) is not None}
        return {
            name: x if name in self.mapped else x.expand(self.size, *x.shape) for name, x in given.items()
        }

    def rank(self, name: str) -> int:
        return int(self.call[name].dim()) - (name in self.mapped)

    def run(self, operands: dict[str, Tensor]) -> Any:
        return self.op(**self.call | operands)


# Gives the results with the mapped axis in front, or None if one call cannot make them.
Fold = Callable[[Batch], Any]


def rule(schema: Schema, fold: Fold | None) -> Callable[..., Any]:
    def kernel(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        call = schema.named(arguments)
        mapped = {name: axis for name, axis in schema.named(axes).items() if isinstance(axis, int)}
        call |= {name: call[name].movedim(axis, 0) for name, axis in mapped.items()}
        batch = Batch(schema.overload, call, set(mapped), info.batch_size)
        results = fold(batch) if fold else None
        results = _one_by_one(batch) if results is None else results
        return results, tree_map(lambda _: 0, results)

    return kernel


def _one_by_one(batch: Batch) -> Any:
    stacks = {name: batch.call[name] for name in batch.mapped}
    if not batch.size:  # one call must still show the results' shapes
        stacks = {name: x.new_zeros(1, *x.shape[1:]) for name, x in stacks.items()}
    each = [batch.run({name: x[i] for name, x in stacks.items()}) for i in range(batch.size or 1)]
    return tree_map(lambda *results: torch.stack(results)[: batch.size], *each)


def matmul(batch: Batch) -> Any:
    ranks = batch.rank("a"), batch.rank("b")
    if "bias" in batch.mapped or 0 in ranks:
        return None
    operands = batch.stacked("a", "b", "residual")
    # A vector becomes a matrix, or the mapped axis would be taken for one of its own.
    vectors = [(name, axis) for name, axis, rank in zip("ab", (-2, -1), ranks, strict=True) if rank == 1]
    for name, axis in reversed(vectors):
        operands |= {one: operands[one].unsqueeze(axis) for one in (name, "residual") if one in operands}
    for name, x in operands.items():
        operands[name] = x[(slice(None), *[None] * (1 + max(2, *ranks) - x.dim()))]
    return batch.run(operands).squeeze([axis for _, axis in vectors])


def linear(batch: Batch) -> Any:
    if "weight" not in batch.mapped or batch.rank("weight") != 2 or batch.call["packings"]:
        return leading_axes(batch)
    names = {"x": "a", "weight": "b"}
    call = {names.get(name, name): value for name, value in batch.call.items()} | {
        "b": batch.call["weight"].mT
    }
    del call["packings"]
    mapped = {names.get(name, name) for name in batch.mapped}
    return matmul(Batch(torch.ops.tilewright.matmul.default, call, mapped, batch.size))


def leading_axes(batch: Batch) -> Any:
    """For an op whose x is [..., K]."""
    if not batch.mapped <= {"x", "residual"} or not batch.rank("x"):
        return None
    return batch.run(batch.stacked("x", "residual"))


def scaled_matmul(batch: Batch) -> Any:
    if not batch.mapped <= {"a", "scale_a"} or not batch.rank("a"):
        return None
    operands = batch.stacked("a", "scale_a")
    a, scale = operands.values()
    if scale.shape[1:].numel() == 1:  # each element's one scale goes to all its rows
        operands["scale_a"] = scale.reshape(batch.size, *[1] * batch.rank("a")).expand(*a.shape[:-1], 1)
    return batch.run(operands)


def tokens(batch: Batch) -> Any:
    """For the experts. Rows that are sorted by `offsets` cannot be joined."""
    by_token = batch.stacked("x", "expert_ids", "routing_weights", "residual")
    if (
        "expert_ids" not in by_token
        or not batch.mapped <= set(by_token)
        or not all(map(batch.rank, by_token))
    ):
        return None
    joined = batch.run({name: x.flatten(0, 1) for name, x in by_token.items()})
    return joined.unflatten(0, by_token["x"].shape[:2])


def attention(batch: Batch) -> Any:
    ranks = {batch.rank(name) for name in "qkv"}
    operands, batch_rank = batch.stacked(*"qkv", "kv_start", "kv_end"), max(*ranks, 3) - 3
    bounds_differ = any(batch.rank(name) != batch_rank for name in operands.keys() - set("qkv"))
    if "sinks" in batch.mapped or len(ranks) > 1 or min(ranks) < 2 or bounds_differ:
        return None
    if ranks != {2}:
        return batch.run(operands)
    # Without an axis of heads, the mapped one would be taken for that.
    results = batch.run(operands | {name: operands[name].unsqueeze(1) for name in "qkv"})
    return tree_map(lambda x: x.squeeze(1), results)


def conv2d(batch: Batch) -> Any:
    if batch.mapped != {"x"} or batch.rank("x") not in (3, 4):
        return None
    x = batch.call["x"]
    return batch.run({"x": x.flatten(0, -4)}).unflatten(0, x.shape[:-3])
