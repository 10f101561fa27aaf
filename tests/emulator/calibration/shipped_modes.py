"""Runs shipped variants on the first emulated GPU that can, and prints the modes of each as JSON.

With `--kinds` it takes one variant of each kind, and with `--all` every one.
"""

import contextlib
import ctypes
import json
import math
import statistics
import sys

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
    """In each family, the smallest variant with each form of operands, and with each set of instructions."""
    by_size = sorted(variants, key=lambda one: (one.kernel.shared_bytes, one.kernel.name))
    chosen, seen = [], set()
    for variant in by_size:
        kinds = {
            (variant.kernel.arch.family, kind(variant.kernel)) for kind in (operands_of, instructions_of)
        }
        if not kinds <= seen:
            chosen.append(variant)
            seen |= kinds
    return chosen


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
    compile_ahead(chosen)
    modes = {variant.kernel.name: None for variant in chosen}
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
    print(json.dumps({**modes, "tw.TensorMap": sorted(probed)}))


if __name__ == "__main__":
    main()
