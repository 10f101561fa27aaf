"""Which variant takes a problem: the one measured fastest on this GPU, or else the one modelled fastest."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.config import UNCONSTRAINED, Config
from tilewright.core.kernel import AuxiliaryKernel, Cost, Kernel, Problem
from tilewright.core.nominal import nominal
from tilewright.core.sizes import is_among, unread_text
from tilewright.errors import UnsupportedError
from tilewright.hardware import Gpu
from tilewright.retired import successors
from tilewright.runtime.library import Library, Timing, Variant

if TYPE_CHECKING:
    from tilewright.runtime.local_tuning import LocalTuning


class Price(NamedTuple):
    """The least is the best: a measured winner comes before any model."""

    is_modelled: bool
    microseconds: float
    cost: Cost

    @classmethod
    def of(cls, kernel: Kernel[Any], problem: Problem, gpu: Gpu, timing: Timing | None) -> Price:
        cost = kernel.cost(problem, gpu)
        if timing and timing.variant == kernel.name:
            return cls(False, timing.microseconds, cost)
        return cls(True, cost.seconds * 1e6, cost)


class Choice(NamedTuple):
    variant: Variant
    price: Price


_PRICE = operator.attrgetter("price")


def rank(
    problem: Problem, gpu: Gpu, variants: Collection[Variant], config: Config = UNCONSTRAINED
) -> list[Choice]:
    """Every variant that can take the problem, best first. There is at least one."""
    return sorted(_priced(problem, gpu, *_admit(problem, gpu, variants, config)), key=_PRICE)


def pick(problem: Problem, gpu: Gpu, variants: Collection[Variant], config: Config) -> Variant:
    """The first that `rank` would give. A lone variant is not priced, which could pin the problem's sizes."""
    if found := _pick_by_floors(problem, gpu, variants, config):
        return found
    admitted, timing = _admit(problem, gpu, variants, config)
    return min(_priced(problem, gpu, admitted, timing), key=_PRICE).variant if admitted[1:] else admitted[0]


def _pick_by_floors(
    problem: Problem, gpu: Gpu, variants: Collection[Variant], config: Config
) -> Variant | None:
    """Branch and bound, where the model alone decides: most variants are neither asked nor priced."""
    op = problem.op
    own = [one for one in variants if one.kernel.op == op]
    if not own or own[0].library.measurements or _was_timed(problem, own[0].library.timed_problems(gpu)):
        return None
    typical = nominal(problem)
    floors = sorted([(one.kernel.least_seconds(typical, gpu), index) for index, one in enumerate(own)])
    if not floors[-1][0]:
        return None
    best: tuple[Cost, int] | None = None
    for floor, index in floors:
        if best and floor > best[0].seconds:
            break
        kernel = own[index].kernel
        with unread_text():
            is_admitted = not config._unmet_by(kernel) and kernel.refusal(problem, gpu) is None
        if is_admitted:
            priced = kernel.cost(typical, gpu), index
            best = min(best or priced, priced)
    return own[best[1]] if best else None


def _priced(problem: Problem, gpu: Gpu, variants: list[Variant], timing: Timing | None) -> list[Choice]:
    """At the nominal size, so that a whole range of sizes has one winner."""
    typical = nominal(problem)
    return [Choice(variant, Price.of(variant.kernel, typical, gpu, timing)) for variant in variants]


def _admit(
    problem: Problem, gpu: Gpu, variants: Collection[Variant], config: Config
) -> tuple[list[Variant], Timing | None]:
    """Those that may take the problem, and the one that was measured fastest on it."""
    op = problem.op
    with unread_text():
        able = [one for one in variants if one.kernel.op == op and one.kernel.refusal(problem, gpu) is None]
    if not able:
        reason = explain_refusal(problem, gpu, [variant.kernel for variant in variants])
        raise UnsupportedError(f"no kernel in this wheel takes this {problem.op}: {reason}")

    admitted = [variant for variant in able if not config._unmet_by(variant.kernel)]
    if not admitted:
        others = successors(config, op, able[0].kernel.arch.family)
        admitted = [one for one in able if not all(other._unmet_by(one.kernel) for other in others)]
    if not admitted:
        nearest = sorted(able, key=lambda variant: len(config._unmet_by(variant.kernel)))[:3]
        raise UnsupportedError(
            f"no kernel in this wheel fits {config} for this {problem.op}; the nearest are "
            f"{', '.join(variant.kernel.name for variant in nearest)}. To add one, build a wheel with "
            f"`make generate CONFIGS=my.toml`, where my.toml holds:\n{config._as_toml()}"
        )

    library = admitted[0].library
    timing = library.timing(gpu, problem) if _was_timed(problem, library.timed_problems(gpu)) else None
    # A caller who names one variant, as `check` and `tune` do, gets it whatever the user's file says.
    if len(variants) > 1 and (local := local_tuning_of(library, gpu)):
        admitted = _without_barred(admitted, local)
        if _was_timed(problem, local.timed_problems):
            timing = local.timing(problem, admitted) or timing
    return admitted, timing


def _was_timed(problem: Problem, keys: Collection[str]) -> bool:
    """A measured size leaves its range, and the others keep it. The copy is in case it caches its key."""
    return bool(keys) and is_among(lambda: copy.copy(problem).key, keys)


def local_tuning_of(library: Library, gpu: Gpu) -> LocalTuning | None:
    if library.measurements is None:
        return None
    from tilewright.runtime import local_tuning  # only those who have such a file wait for its reader

    return local_tuning.load(library.measurements, library, gpu)


def _without_barred(variants: list[Variant], local: LocalTuning) -> list[Variant]:
    if sound := [variant for variant in variants if variant.kernel.name not in local.barred]:
        return sound
    name = variants[0].kernel.name
    raise UnsupportedError(
        f"{local.source} bars every kernel that takes this {variants[0].kernel.op}, such as {name} "
        f"({local.barred[name]}): report that, or delete its line if the machine was at fault"
    )


def explain_refusal(problem: Problem, gpu: Gpu, kernels: Iterable[Kernel[Any]]) -> str:
    """In the words of the kernel that has the fewest objections."""
    relevant = [
        kernel for kernel in kernels if kernel.op == problem.op and not isinstance(kernel, AuxiliaryKernel)
    ]
    if not relevant:
        return f"{problem.op} has no kernels for compute capability {gpu.capability[0]}.{gpu.capability[1]}"
    nearest = min(relevant, key=lambda kernel: len(list(kernel.refusals(problem))))
    return str(nearest.refusal(problem, gpu))
