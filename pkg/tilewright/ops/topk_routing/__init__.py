"""tw.topk_routing."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

from tilewright.config import Config
from tilewright.core.checks import (
    MAX_EXTENT,
    check_choice,
    check_flag,
    checked_float,
    require_dtype,
    require_shape,
)
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Matrices, as_matrices
from tilewright.core.tile import WARP_THREADS
from tilewright.dtypes import FLOAT32, FLOAT_DTYPES, INT32
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime.op import Op

SCORES = ("softmax", "sigmoid")
# A warp takes a token. Each lane keeps one choice, one group's score, and the best of 32 experts.
MAX_TOP_K = MAX_GROUPS = WARP_THREADS
MAX_EXPERTS = WARP_THREADS * WARP_THREADS


def topk_routing(
    logits: ArrayLike,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    out: tuple[ArrayLike, ArrayLike] | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> tuple[AnyArray, AnyArray]:
    """Chooses each token's experts from a router's logits, and gives their weights, in float32.

    Args:
        logits: `[T, E]`, with any strides, in float16, bfloat16 or float32. E is at most 1024. An expert
            whose logit is NaN or -inf is never chosen.
        top_k: How many experts each token gets, at most 32.
        score: "softmax" over all the experts, or "sigmoid" of each logit.
        normalize: Whether the chosen scores are divided by their sum.
        bias: `[E]`, in any of the three dtypes. It is added to the scores to steer the choice, and is no part
            of the weights.
        groups: Into how many equal runs the experts fall, at most 32. A group counts as the sum of its two
            best biased scores.
        top_groups: From how many of the best groups the experts are chosen.
        scale: Multiplies the weights last.
        out: Two arrays of the results' shapes and dtypes to write to, as a CUDA graph of `tw.Tensor`s needs.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        int32 ids and float32 weights, both `[T, top_k]`, as `moe` takes them. The best expert comes first,
        and a tie goes to the lower id. Where no usable expert is left, the id is -1 and the weight 0.

    Raises:
        ShapeError: The operands' shapes do not match, or an option is invalid.
        UnsupportedError: The call is past a limit, or no kernel takes these dtypes or this `config`.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> ids, weights = tw.topk_routing(tw.asarray([[0, 2, -1, 2]], "float16"), 2)
        >>> ids.numpy().tolist(), weights.numpy().round(3).tolist()
        ([[1, 3]], [[0.5, 0.5]])
    """
    options = (top_k, score, normalize, groups, top_groups, scale, config)
    if out is not None:
        ids, weights = TOPK_ROUTING.by_result(out).values()
        _INTO.run((logits, bias, ids, weights), options, None, stream)
        return ids, weights
    results: tuple[AnyArray, AnyArray] = TOPK_ROUTING.run((logits, bias), options, None, stream)
    return results


@dataclass(frozen=True)
class RoutingProblem:
    logits: Matrices
    bias: Matrices | None  # one row
    ids: Matrices
    weights: Matrices
    score: str
    normalize: bool
    groups: int  # 1 if every group is kept
    top_groups: int
    scale: float

    op = "topk_routing"
    batch_invariant = True  # whatever the config

    def nominal(self, tile_m: int) -> RoutingProblem:
        """See PieceKernel.cost."""
        return self

    @property
    def flops(self) -> int:
        return self.logits.rows * self.logits.cols

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes((1, 1)) for one in (self.logits, self.bias, self.ids, self.weights) if one)

    @property
    def key(self) -> str:
        logits, flags = self.logits, " normalized" * self.normalize + " biased" * bool(self.bias)
        return (
            f"topk_routing {logits.dtype} {logits.rows}x{logits.cols} {logits.layout_key} "
            f"top {self.ids.cols} in {self.top_groups} of {self.groups} groups, {self.score}{flags}"
        )


def _results(logits: Operand, top_k: int) -> list[Result]:
    return [Result(dtype, (*logits.layout.shape[:-1], int(top_k))) for dtype in (INT32, FLOAT32)]


def _checked_count(name: str, value: Any, most: int, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= most:
        raise ShapeError(f"{name} is {value!r}; it must be a whole number from 1 to {most}, {what}")
    return int(value)


def _lower_into(
    logits: Operand,
    bias: Operand | None,
    ids: Operand | None,
    weights: Operand | None,
    out: Output,
    *,
    top_k: int,
    score: str,
    normalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
) -> list[RoutingProblem]:
    require_dtype(logits, FLOAT_DTYPES)
    if len(logits.layout.shape) != 2 or not logits.layout.shape[1]:
        raise ShapeError(f"logits is {logits.layout.shape}; it must be [T, E], with at least one expert")
    tokens, experts = logits.layout.shape
    check_choice("score", score, SCORES)
    check_flag("normalize", normalize)
    groups = _checked_count("groups", groups, experts, "the number of experts")
    if groups > 1 and (experts % groups or groups == experts):
        raise ShapeError(f"groups is {groups}; it must divide the {experts} experts into groups of 2 or more")
    top_groups = _checked_count("top_groups", top_groups, groups, "the number of groups")
    top_k = _checked_count("top_k", top_k, experts // groups * top_groups, "the experts to choose from")
    for name, count, most in (
        ("top_k", top_k, MAX_TOP_K),
        ("groups", groups, MAX_GROUPS),
        ("the number of experts in logits", experts, MAX_EXPERTS),
        ("the number of tokens in logits", tokens, MAX_EXTENT),
    ):
        if count > most:
            raise UnsupportedError(f"{name} is {count}; the limit is {most}")
    if bias:
        require_dtype(bias, FLOAT_DTYPES)
        require_shape(bias, "one for each expert", (experts,))
    scale = checked_float("scale", scale)
    for given, (dtype, shape, _) in zip((ids, weights), _results(logits, top_k), strict=True):
        if given and (given.layout.dtype, given.layout.shape) != (dtype, shape):
            name, _, layout = given
            raise ShapeError(f"{name} in out is {layout.dtype} {layout.shape}; it must be {dtype} {shape}")
    if top_groups == groups:
        top_groups = groups = 1
    chosen, gains = map(as_matrices, (ids, weights) if ids and weights else out.results)
    arrays = as_matrices(logits), as_matrices(bias).transposed if bias else None, chosen, gains
    return [RoutingProblem(*arrays, score, bool(normalize), groups, top_groups, scale)] if tokens else []


def _lower(
    logits: Operand,
    bias: Operand | None,
    out: Output,
    *,
    top_k: int,
    score: str,
    normalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
) -> list[RoutingProblem]:
    options: dict[str, Any] = {"top_k": top_k, "score": score, "normalize": normalize, "scale": scale}
    return _lower_into(logits, bias, None, None, out, groups=groups, top_groups=top_groups, **options)


_RESULTS, _VARYING = ("ids", "weights"), {"logits": slice(1), "bias": slice(0)}
_INTO = Op(
    topk_routing,
    _lower_into,
    returns=(),
    mutates=_RESULTS,
    public=False,
    varying=_VARYING | dict.fromkeys(_RESULTS, slice(1)),
)
TOPK_ROUTING = Op(topk_routing, _lower, _results, returns=_RESULTS, into=_INTO, varying=_VARYING)
