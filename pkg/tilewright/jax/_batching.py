"""jax.vmap of an op: one call that takes the mapped axis as more rows or batches, or else a loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tilewright.jax._ffi import Array, Arrays

Results = tuple[Array, ...]


class Fold(NamedTuple):
    """Which operands have the axis that the mapped one may join. All the others must be unmapped."""

    ranks: dict[str, int]  # each with the least rank that it must have
    merges: bool = False  # into their first axis; otherwise the op takes further leading axes


_ROWS = Fold({"x": 1, "residual": 1})
_TOKENS = Fold({"x": 2, "expert_ids": 1, "routing_weights": 2, "residual": 2}, merges=True)
_FOLDS = {
    "linear": _ROWS,
    "gated_linear": _ROWS,
    "rms_norm": _ROWS,
    "quantize_fp8": _ROWS,
    "grouped_matmul": _TOKENS,
    "moe": _TOKENS,
    "topk_routing": Fold({"logits": 2}, merges=True),
    "conv2d": Fold({"x": 4}, merges=True),
}


def batched(
    op: str, run: Callable[[Arrays], Results], size: int, arrays: Arrays, mapped: set[str]
) -> Results:
    """The `mapped` operands have one more axis, of this size, in front. So have all the results."""
    shapes = {name: array.shape[name in mapped :] for name, array in arrays.items()}
    fold = _fold_for(op, shapes, mapped)
    joined = {name: arrays[name] for name in (fold.ranks if fold else ()) if name in arrays}
    if (
        not fold
        or not mapped <= joined.keys()
        or any(len(shapes[name]) < fold.ranks[name] for name in joined)
    ):
        results: Results = jax.lax.map(lambda one: run(arrays | one), {name: arrays[name] for name in mapped})
        return results

    joined = {
        name: x if name in mapped else jnp.broadcast_to(x, (size, *x.shape)) for name, x in joined.items()
    }
    if not fold.merges:
        return run(arrays | joined)
    rows = next(iter(joined.values())).shape[1]
    merged = {name: x.reshape(size * x.shape[1], *x.shape[2:]) for name, x in joined.items()}
    return tuple(x.reshape(size, rows, *x.shape[1:]) for x in run(arrays | merged))


def _fold_for(op: str, shapes: dict[str, tuple[int, ...]], mapped: set[str]) -> Fold | None:
    ranks = {name: len(shape) for name, shape in shapes.items()}
    if op == "matmul":
        if "b" not in mapped and ranks["b"] <= 2:
            return Fold({"a": 1, "residual": 0})
        # The op broadcasts an unmapped matrix by itself, with no copy.
        own = [name for name in "ab" if name in mapped]
        return Fold(dict.fromkeys(own, max(2, ranks["a"], ranks["b"])) | {"residual": 0}) if own else None
    if op == "attention":
        # With no axis of heads, the mapped one would be taken for that.
        rank = max(3, *(ranks[name] for name in "qkv"))
        own = [name for name in "qkv" if name in mapped or name == "q"]
        return Fold(dict.fromkeys(own, rank) | dict.fromkeys(("kv_start", "kv_end"), rank - 3))
    if op == "scaled_matmul":
        has_row_scales = ranks["scale_a"] and shapes["scale_a"][:-1] == shapes["a"][:-1]
        return Fold({"a": 1, "scale_a": 1} if has_row_scales else {"a": 1})
    # Rows that are sorted by expert cannot be joined.
    return None if "offsets" in ranks else _FOLDS.get(op)
