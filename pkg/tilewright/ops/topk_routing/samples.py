"""Sample routers, and their choices in float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.row import FloatDType, Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.hardware import Gpu
from tilewright.ops.topk_routing import TOPK_ROUTING, RoutingProblem

# Relative, of a weight. Biased scores that are as close as the second may swap places in float32.
TOLERANCE, NEAR_TIE = 2.0**-18, 2.0**-20


@dataclass(frozen=True, kw_only=True)
class RoutingRow(Row):
    dtype: FloatDType = FloatDType(BFLOAT16)  # noqa: RUF009
    tokens: int
    experts: int
    top_k: int
    score: Literal["softmax", "sigmoid"] = detail("softmax")
    normalize: bool = detail(True)
    bias: bool = detail(False)
    groups: int = detail(1)
    top_groups: int = detail(1)

    def call(self, scale: float = 1.0) -> Call:
        return TOPK_ROUTING.describe(
            Layout.dense(self.dtype, (self.tokens, self.experts)),
            self.top_k,
            bias=Layout.dense(FLOAT32, [self.experts]) if self.bias else None,
            scale=scale,
            **{name: getattr(self, name) for name in ("score", "normalize", "groups", "top_groups")},
        )

    @classmethod
    def nearest(cls, problem: RoutingProblem, call: Call) -> Row:
        return cls(
            dtype=FloatDType(problem.logits.dtype),
            tokens=problem.logits.rows,
            experts=problem.logits.cols,
            top_k=problem.ids.cols,
            bias=bool(problem.bias),
            **{name: getattr(problem, name) for name in ("score", "normalize", "groups", "top_groups")},
        )


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    columns: list[dict[str, Any]] = [
        {"experts": 128, "top_k": 8, "tokens": 4 * gpu.sms + 1},
        {"experts": 5, "top_k": 5, "dtype": FLOAT16, "score": "sigmoid"},
        {"experts": 1021, "top_k": 32, "normalize": False},
        {"experts": 384, "top_k": 8, "bias": True, "normalize": False},
        {"experts": 160, "top_k": 6, "groups": 8, "top_groups": 3},
        {"experts": 256, "top_k": 8, "groups": 8, "top_groups": 4, "score": "sigmoid", "bias": True},
        {"experts": 512, "top_k": 10, "groups": 4, "top_groups": 1, "dtype": FLOAT32},
    ]
    for one in columns:
        yield RoutingRow(**{"tokens": 7} | one).call(scale=2.5)


def chosen_operands(call: Call, random: Any) -> dict[str, Any]:
    """No two logits of a row are equal, even in bfloat16: other libraries break ties as they like."""
    import numpy as np

    tokens, experts = call.operands[0].shape  # type: ignore[union-attr]
    sizes = np.outer([0.25, 0.5, 1, 2], np.arange(128, 256) / 128).ravel()
    values = random.choice(np.concatenate([-sizes, sizes]).astype(np.float32), experts, replace=False)
    spread = 0.1 if call.options["score"] == "sigmoid" else 1 / experts
    return {
        "logits": random.permuted(np.tile(values, (tokens, 1)), axis=1),
        "bias": spread * random.standard_normal(experts),
    }


def _ranked(keys: Any, count: int) -> tuple[Any, Any]:
    """The places of the best keys of each row, and whether float32 could rank them otherwise."""
    import numpy as np

    order = np.argsort(-keys, axis=1, kind="stable")[:, : count + 1]
    best = np.take_along_axis(keys, order, 1)
    return order[:, :count], (best[:, :-1] - best[:, 1:] < NEAR_TIE * abs(best[:, :1])).any(1, keepdims=True)


def _routed(call: Call, operands: tuple[Any, ...], window: Window) -> list[Expected]:
    import numpy as np

    (logits, bias), options, (rows, cols) = operands, call.options, window
    powers = np.exp(load(logits[rows]))
    scores = powers / (powers.sum(1, keepdims=True) if options["score"] == "softmax" else 1 + powers)
    keys = scores if bias is None else scores + load(bias)
    by_group, unsure = keys.reshape(len(keys), options["groups"], -1), False
    if options["groups"] > 1:
        kept, unsure = _ranked(np.sort(by_group)[..., -2:].sum(-1), options["top_groups"])
        is_kept = (np.arange(options["groups"])[:, None] == kept[:, None]).any(-1, keepdims=True)
        keys = np.where(is_kept, by_group, -np.inf).reshape(keys.shape)
    ids, is_near_tie = _ranked(keys, options["top_k"])
    weights = np.take_along_axis(scores, ids, 1)
    weights *= options["scale"] / (weights.sum(1, keepdims=True) if options["normalize"] else 1)
    excused, weights = np.where(unsure | is_near_tie, np.inf, 0), weights[:, cols]
    return [
        Expected(ids[:, cols].astype(float), excused),
        Expected(weights, excused + abs(weights) * TOLERANCE),
    ]


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    return _routed(call, operands, window)[0]


def further_references(call: Call, operands: tuple[Any, ...], window: Window) -> list[Expected]:
    return _routed(call, operands, window)[1:]


SAMPLES = Samples(RoutingRow, cases, reference, chosen_operands, further_references)
