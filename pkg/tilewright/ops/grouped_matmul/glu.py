"""The gated linear unit between the two matmuls of tw.moe: templates/grouped_matmul/glu.cuh."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arguments import Arguments
from tilewright.core.checks import check_choice
from tilewright.core.matrices import Matrices
from tilewright.errors import ShapeError

OAI_SLOPE = 1.702
# Every activation is g * sigmoid(linear * g + cubic * g^3) * (u + up_offset), with these three numbers.
# (1 + tanh u) / 2 is sigmoid 2u.
COEFFICIENTS = {
    "silu": (1.0, 0.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0.0),
    "swiglu_oai": (OAI_SLOPE, 0.0, 1.0),
}
# Within float32's range.
LIMITS = (1e-30, 1e38)


class Glu(NamedTuple):
    activation: str = "silu"
    limit: float | None = None
    interleaved: bool = False

    @classmethod
    def checked(cls, activation: Any, limit: Any, interleaved: Any) -> Glu:
        check_choice("activation", activation, tuple(COEFFICIENTS))
        least, most = LIMITS
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if limit is not None and not (is_number and least <= limit <= most):
            raise ShapeError(f"limit is {limit!r}; it must be None or a number from {least} to {most}")
        if not isinstance(interleaved, bool):
            raise ShapeError(f"interleaved is {interleaved!r}; it must be True or False")
        return cls(activation, limit and float(limit), interleaved)

    @property
    def key(self) -> str:
        """What sets it apart from plain SwiGLU."""
        activation = f"+{self.activation}" * (self.activation != "silu")
        return activation + "+limit" * (self.limit is not None) + "+interleaved" * self.interleaved

    def halves(self, both: Matrices) -> Matrices:
        """The gate's rows of `both`, with the distance to up's as the outer batch stride."""
        rows, stride = both.rows // 2, both.row_stride
        row_stride, to_up = (2 * stride, stride) if self.interleaved else (stride, rows * stride)
        return both._replace(rows=rows, row_stride=row_stride, batch_strides=(both.batch_strides[0], to_up))


@dataclass(frozen=True)
class GluArguments(Arguments):
    limit: float
    linear: float  # this and the next give the exponent of 2 in the sigmoid
    cubic: float
    up_offset: float

    @classmethod
    def of(cls, glu: Glu) -> GluArguments:
        linear, cubic, up_offset = COEFFICIENTS[glu.activation]
        # Adding -0 changes no number, not even -0.
        return cls(glu.limit or math.inf, -linear / math.log(2), -cubic / math.log(2), up_offset or -0.0)
