"""Runs shipped variants on the first emulated GPU that can, and prints the modes of each as JSON.

With `--kinds` it takes one variant of each kind, and reads a float16 variant's modes off its bfloat16 twin.
With `--all` it runs every one, and checks that the twins agree.
"""

import contextlib
import ctypes
import json
import math
import statistics
import sys
from collections import defaultdict

from emulator.api import hooks
from gpu_check import map_probes
from tests.support.cubins import compile_ahead
from tilewright.core.traits import traits_of
from tilewright.errors import UnsupportedError
from tilewright.measure.case import Case, cases_launching
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device

WIDEST_SWIZZLE_BYTES = 128


def devices():
    count = ctypes.c_int()
    hooks().call("cuDeviceGetCount", ctypes.byref(count))
    return map(get_device, range(count.value))


def operands_of(kernel):
    """What selects how a tile lies in shared memory. Its sides matter by their alignment, for the swizzle."""
    settings = kernel.settings
    sides = (settings.tile_m, settings.tile_n, settings.tile_k)
    size = settings.dtype.size if settings.dtype else 1
    alignments = (math.gcd((side or 0) * size, WIDEST_SWIZZLE_BYTES) for side in sides)
    return settings._replace(tile_m=None, tile_n=None, tile_k=None, stages=None), *alignments


def instructions_of(kernel):
    return traits_of(kernel).protocol, kernel.settings.dtype


def one_of_each_kind(variants):
    """Few and small variants that have each set of instructions in each family, and each form of operands.

    A template that several families share lays its operands out alike on all of them.
    """
    families = defaultdict(set)
    for variant in variants:
        families[variant.kernel.template].add(variant.kernel.arch.family)

    def kinds_of(kernel):
        return {
            "instructions": (kernel.arch.family, instructions_of(kernel)),
            "operands": (frozenset(families[kernel.template]), operands_of(kernel)),
        }

    by_size = sorted(variants, key=lambda one: (one.kernel.shared_bytes, one.kernel.name))
    chosen, seen = [], set()
    # Other tests compile the first lot anyway, and compiling is most of the cost.
    for aspect in ("instructions", "operands"):
        for variant in by_size:
            kinds = kinds_of(variant.kernel)
            if kinds[aspect] not in seen:
                chosen.append(variant)
                seen.update(kinds.values())
    return chosen


def bfloat16_twins(variants):
    """By name, for each float16 variant that differs from a bfloat16 one only in how it spells the type."""
    by_name = {variant.kernel.name: variant for variant in variants}
    return {
        name: twin
        for name, variant in by_name.items()
        if "_f16_" in name
        and (twin := by_name.get(name.replace("_f16_", "_bf16_")))
        and traits_of(twin.kernel) == traits_of(variant.kernel)
    }


def in_float16(modes):
    return sorted({mode.replace("bf16", "f16") for mode in modes})


def small_cases(variant, device):
    """The large ones go round the same loops more often, and take most of the time."""
    calls = cases_launching(variant, device)
    flops = [sum(problem.flops for problem in call.lower().problems) for call in calls]
    return [call for call, work in zip(calls, flops, strict=True) if work <= 4 * statistics.median(flops)]


def modes_of(variant, device):
    for call in small_cases(variant, device):
        Case(call, device, "integers").launch(call.config)
    own = (launch for launch in hooks().take_launches() if launch.kernel == variant.kernel.name)
    return sorted({mode for launch in own for mode in launch.modes})


def probed_modes(device):
    """A user's tensor map reaches modes that no case does."""
    with contextlib.redirect_stdout(sys.stderr):
        for name in map_probes.PROBES:
            map_probes.run(name, device)
    return {mode for launch in hooks().take_launches() for mode in launch.modes}


def main():
    shipped = library.shipped()
    every = [variant for arch in shipped.archs for variant in shipped.variants(arch).values()]
    chosen = every if "--all" in sys.argv else one_of_each_kind(every)
    twins = bfloat16_twins(every)
    to_run = chosen if "--all" in sys.argv else {twins.get(one.kernel.name, one) for one in chosen}
    compile_ahead(to_run)
    modes = {variant.kernel.name: None for variant in to_run}
    probed = set()
    for device in devices():
        try:
            variants = shipped.variants_on(device)
        except UnsupportedError:
            continue
        for name, variant in variants.items():
            if modes.get(name, []) is None and variant.kernel.shared_bytes <= device.gpu.shared_bytes:
                modes[name] = modes_of(variant, device)
        probed |= probed_modes(device)
    for name, twin in twins.items():
        if (found := modes.get(twin.kernel.name)) is not None:
            assert modes.setdefault(name, in_float16(found)) == in_float16(found), (
                f"{name} is unlike its twin"
            )
    print(json.dumps({**modes, "tw.TensorMap": sorted(probed)}))


if __name__ == "__main__":
    main()
