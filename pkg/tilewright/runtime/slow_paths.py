"""Tells the caller when a sizeable problem misses the fast route. Only planning comes here."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection

from tilewright.config import UNCONSTRAINED, Config
from tilewright.core.call import Call
from tilewright.core.kernel import AuxiliaryKernel, Problem, SlowPath
from tilewright.errors import PerformanceWarning
from tilewright.hardware import Gpu
from tilewright.runtime.library import Variant
from tilewright.runtime.selection import Choice

# A problem is sizeable if it reaches either of the first two, and its modelled time is several launches'.
LEAST_FLOPS, LEAST_BYTES, LEAST_SECONDS = 1 << 27, 1 << 20, 20e-6
# A warning points at the innermost line that is in none of these.
LIBRARIES = ("tilewright", "torch", "transformers", "accelerate", "kernels")

_reported: set[object] = set()


def is_sizeable(problem: Problem, choice: Choice) -> bool:
    is_large = problem.flops >= LEAST_FLOPS or problem.nbytes >= LEAST_BYTES
    return is_large and choice.price.cost.seconds >= LEAST_SECONDS


def find(
    problem: Problem, gpu: Gpu, choice: Choice, variants: Collection[Variant], config: Config = UNCONSTRAINED
) -> SlowPath | None:
    """Why the problem had to take this choice, if that is a general kernel."""
    if not (found := choice.variant.kernel.slow_path(problem)):
        return None
    kernels = [one.kernel for one in variants if one.kernel.op == problem.op]
    # A fast kernel that could take it has lost on price, or to the caller's Config.
    if any(not one.slow_path(problem) for one in kernels if one.refusal(problem, gpu) is None):
        return None
    if config != UNCONSTRAINED:
        admitted = (
            one for one in kernels if not isinstance(one, AuxiliaryKernel) and not config._unmet_by(one)
        )
        if all(one.slow_path(problem) for one in admitted):
            return None
    return found


def describe(found: SlowPath, choice: Choice) -> str:
    name = choice.variant.kernel.name
    return f"{found.effect} ({name}), because {found.cause}. Cure: {found.cure}."


def warn(call: Call, problem: Problem, gpu: Gpu, choice: Choice, variants: Collection[Variant]) -> None:
    suspected = choice.variant.kernel.slow_path(problem)
    if not suspected or not is_sizeable(problem, choice):
        return
    # As with Python's own record of what it has shown, a change of the filters starts afresh.
    filters = (one for one in warnings.filters if issubclass(PerformanceWarning, one[2]))
    identity = (call.op.name, suspected.kind, *filters)
    if identity not in _reported and (found := find(problem, gpu, choice, variants, call.constraints)):
        warnings.warn(f"{call.op} {describe(found, choice)}", PerformanceWarning, stacklevel=callers_level())
        # Not reached if a filter made that an error, so the next call raises it too.
        _reported.add(identity)


def callers_level() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in LIBRARIES:
        frame, level = frame.f_back, level + 1
    return level
