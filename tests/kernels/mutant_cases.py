"""Chooses the variants to mutate, and runs mutants in their place."""

import functools
import itertools
from collections import defaultdict

import tilewright as tw
from emulator.api import SCHEDULES, hooks
from generator.compile import compiler
from generator.compile.render import render
from generator.compile.toolchain import toolchain_for
from tests.kernels.mutator import Annotated, opcodes
from tests.kernels.test_variants import one_of_each, protocol_of
from tests.support.cubins import compile_ahead
from tilewright.measure.case import Case, WrongResult, cases_launching
from tilewright.runtime import library
from tilewright.runtime.cuda.device import device_count, get_device

# What the emulator says of a mutant that is no PTX, which proves nothing about the checks.
MALFORMED = ("INVALID_PTX", "INVALID_IMAGE", "NOT_SUPPORTED")


def families():
    """The shipped variants, by template and family of architectures."""
    shipped, found = library.shipped(), defaultdict(list)
    for arch in shipped.archs:
        for variant in shipped.variants(arch).values():
            found[f"{variant.kernel.template.partition('.')[0]} on {arch.family}"].append(variant)
    return found


def representatives(variants, each_copy=False):
    """Few and small variants that between them have every synchronising instruction, beside every other.

    Reading a variant's instructions means compiling it, so only the exhaustive scope reads them all.
    """
    if not each_copy:
        variants = one_of_each(variants, lambda kernel: (protocol_of(kernel), kernel.pdl, _is_deep(kernel)))
    compile_ahead(variants)
    by_size = sorted(variants, key=lambda variant: (variant.kernel.shared_bytes, variant.kernel.name))
    features = {variant: _features(variant) for variant in by_size}
    chosen, uncovered = [], set().union(*features.values())
    while uncovered:
        chosen.append(max(by_size, key=lambda variant: len(features[variant] & uncovered)))
        uncovered -= features[chosen[-1]]
    return chosen


def _features(variant):
    """A cubin holds its PTX, with a NUL for each line end."""
    sequence = opcodes(variant.read().decode("latin-1").replace("\0", "\n"))
    deep = {(opcode, "in a deep pipeline") for opcode in sequence if _is_deep(variant.kernel)}
    return (
        {*sequence, *itertools.pairwise(sequence), *deep, *protocol_of(variant.kernel)} if sequence else set()
    )


def _is_deep(kernel):
    """Two stages leave nothing in flight between k-blocks, so some of their waits have no work."""
    return (kernel.settings.stages or 0) > 2


class Bench:
    """One variant's cases, for its mutants to attempt."""

    def __init__(self, variant):
        self.variant = variant
        self.device = next(
            device
            for device in map(get_device, range(device_count()))
            if device.gpu.capability == variant.kernel.arch.capability
        )
        compiled = compiler.compile_source(variant.kernel, render(variant.kernel), toolchain_for("13"))
        self.source = Annotated(compiled)

    @functools.cached_property
    def _runs(self):
        cases = [Case(call, self.device, "integers") for call in cases_launching(self.variant, self.device)]
        assert cases, f"no case launches {self.variant}"
        return list(itertools.product(SCHEDULES, cases))

    @functools.cached_property
    def passes_unchanged(self):
        return self.catch(self.source.ptx) is None

    def catch(self, ptx):
        """How a kernel with that PTX fails, or None."""
        variants = library.Library(self.variant.library.folder).variants(self.variant.kernel.arch)
        variants[self.variant.kernel.name].read = ptx.encode
        for schedule, case in self._runs:
            with hooks().options(schedule=schedule):
                try:
                    case.attempt(variants[case.call.config.kernel.name])
                except (WrongResult, tw.DriverError) as error:
                    cause = f"{error} {hooks().take_fault()}"
                    assert not any(word in cause for word in MALFORMED), cause
                    return cause
        return None
