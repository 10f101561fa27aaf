"""Decides what ships for one architecture, and which shipped variant each workload row then gets."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from generator import WORKLOADS, BuildError
from generator.inputs import configs
from generator.select import tuner
from generator.select.evidence import TODAY, Evidence, Today
from tilewright import registry
from tilewright.core.kernel import Kernel, Problem
from tilewright.core.nominal import nominal
from tilewright.core.space import Group, Space
from tilewright.hardware import Arch, Gpu, tuning_target
from tilewright.measure.workload import Entry
from tilewright.runtime.library import Timing
from tilewright.runtime.measurements import Measurements
from tilewright.runtime.selection import Price, explain_refusal


class Pick(NamedTuple):
    entry: Entry
    kernel: Kernel[Any]
    microseconds: float
    measured: bool
    bound: str


@dataclass(frozen=True)
class Shipment:
    arch: Arch
    gpu: Gpu
    selections: dict[str, tuner.Selection]  # by op
    picks: list[Pick]
    skipped: list[tuple[Entry, str]]
    timings: dict[str, dict[str, Timing]]  # by GPU identity, then problem key
    failures: dict[str, str]  # why a variant was dropped, by name
    warnings: list[str]
    notes: list[str]

    @property
    def kernels(self) -> list[Kernel[Any]]:
        chosen = [kernel for selection in self.selections.values() for kernel in selection.kernels]
        return list(dict.fromkeys([*chosen, *(other for kernel in chosen for other in kernel.auxiliaries)]))


def decide(
    arch: Arch,
    entries: Sequence[Entry],
    measurements: Iterable[Measurements] = (),
    requests: Sequence[configs.Request] = (),
    today: Today = TODAY,
    refuse_failed: bool = True,
) -> Shipment:
    """A failure of a variant that must ship stops the build, but not `make tune`, which alone can mend it."""
    gpu = tuning_target(arch)
    groups = {op: space.valid_groups(arch) for op, space in registry.spaces().items()}
    everything = [kernel for some in groups.values() for group in some for kernel in group]
    # The best-measured GPU of this architecture guides the choice; each one's winners ship in the manifest.
    evidence = [Evidence(one, everything, today) for one in measurements if arch.runs_on(one.capability)]
    evidence.sort(key=lambda one: (-len(one.microseconds), one.gpu))
    measured = evidence[0].microseconds if evidence else {}
    failures = {name: why for one in evidence for name, why in one.failures.items()}

    def select(op: str, space: Space, problems: Sequence[Problem]) -> tuner.Selection:
        required = dict.fromkeys(space.baseline(arch), "ships with any workload")
        required |= dict.fromkeys(asked_for(op, problems), "asked for in CONFIGS")
        if refuse_failed:
            _refuse_failed(required, failures)
        goal = tuner.GOALS[arch.family]
        return tuner.select(problems, trusted[op], required, gpu, measured, goal, space.most_tuned(arch))

    def asked_for(op: str, problems: Sequence[Problem]) -> list[Group]:
        sample = list(tuner.thin(problems, {})) if requests else []
        found = []
        for request in requests:
            each = (
                configs.satisfy(one, groups[op], sample, gpu) for one in (request, *request.successors(arch))
            )
            found += next(filter(None, each), [])
        return found

    trusted = {
        op: [group for group in some if not any(kernel.name in failures for kernel in group)]
        for op, some in groups.items()
    }
    default, own = _problems_by_origin(entries)
    has_default = any(default.values())
    selections = {}
    for op, space in registry.spaces().items():
        if not trusted[op] and not list(space.baseline(arch)) and not asked_for(op, default[op] + own[op]):
            continue
        if has_default and own[op]:
            # Tuned together, the two would share one limit on variants, and each would thin the other.
            apart = select(op, space, default[op]), select(op, space, own[op])
            kept = tuner.unite(*apart, own[op], gpu, measured)
            selections[op] = tuner.select(
                default[op] + own[op], trusted[op], kept, gpu, measured, most_tuned=0
            )
        else:
            selections[op] = select(op, space, default[op] + own[op])

    shipped = [kernel for selection in selections.values() for kernel in selection.kernels]
    timings = {one.gpu: one.winners({kernel.name for kernel in shipped}) for one in evidence}
    picks, skipped = _assign(entries, shipped, gpu, timings[evidence[0].gpu] if evidence else {})
    warnings = [
        f"{one.stale} timings from {one.gpu} are of other code and do not count: run `make tune`"
        for one in evidence
        if one.stale
    ]
    warnings += [
        f"nothing for {arch} fits {one.place}" for one in requests if not any(map(one.is_met_by, shipped))
    ]
    notes = [f"{len(one.microseconds)} problems measured on {one.gpu}" for one in evidence]
    return Shipment(arch, gpu, selections, picks, skipped, timings, failures, warnings, notes)


def _problems_by_origin(
    entries: Sequence[Entry],
) -> tuple[dict[str, list[Problem]], dict[str, list[Problem]]]:
    """By op, those of the default workload and the others. A row for a range of sizes gives several."""
    default: dict[str, list[Problem]] = defaultdict(list)
    own: dict[str, list[Problem]] = defaultdict(list)
    for entry in entries:
        _, *smaller = entry.row.spread()
        problems = default if entry.place.startswith(f"{WORKLOADS}{os.sep}") else own
        for problem in (*entry.problems, *(one for row in smaller for one in row.call().lower().problems)):
            problems[problem.op].append(problem)
    return default, own


def timings_of(shipments: Iterable[Shipment]) -> dict[str, dict[str, Timing]]:
    return {gpu: winners for shipment in shipments for gpu, winners in shipment.timings.items()}


def require_satisfied(requests: Iterable[configs.Request], shipments: Sequence[Shipment]) -> None:
    """A request may be too much for some architectures, but not for all."""
    for request in requests:
        if not any(request.is_met_by(kernel) for shipment in shipments for kernel in shipment.kernels):
            every = (
                space.valid_groups(one.arch) for space in registry.spaces().values() for one in shipments
            )
            raise BuildError(configs.why_unsatisfied(request, (group for some in every for group in some)))


def _refuse_failed(required: Iterable[Group], failures: Mapping[str, str]) -> None:
    for kernel in (kernel for group in required for kernel in group if kernel.name in failures):
        raise BuildError(
            f"{kernel.name} must ship, but {failures[kernel.name]}: fix it and run `make tune` with that "
            "problem in the workload, or delete that line of the measurements if the machine was at fault"
        )


def _assign(
    entries: Sequence[Entry], shipped: Sequence[Kernel[Any]], gpu: Gpu, timings: Mapping[str, Timing]
) -> tuple[list[Pick], list[tuple[Entry, str]]]:
    def pick(entry: Entry, problem: Problem) -> Pick | None:
        timing = timings.get(problem.key) if timings else None
        typical = nominal(problem)
        able = (kernel for kernel in shipped if kernel.refusal(problem, gpu) is None)
        priced = [(Price.of(kernel, typical, gpu, timing), kernel.name, kernel) for kernel in able]
        if not priced:
            return None
        price, _, kernel = min(priced)
        return Pick(entry, kernel, price.microseconds, not price.is_modelled, price.cost.bound)

    picks, skipped = [], []
    for entry in entries:
        for problem in entry.problems:
            if chosen := pick(entry, problem):
                picks.append(chosen)
            else:
                skipped.append((entry, explain_refusal(problem, gpu, shipped)))
    return picks, skipped
