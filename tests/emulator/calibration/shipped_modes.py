"""Runs every shipped variant on the first emulated GPU that can, and prints the modes of each as JSON."""

import contextlib
import ctypes
import json
import statistics
import sys

from emulator.api import hooks
from gpu_check import map_probes
from tilewright.errors import UnsupportedError
from tilewright.measure.case import Case, cases_launching
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device


def devices():
    count = ctypes.c_int()
    hooks().call("cuDeviceGetCount", ctypes.byref(count))
    return map(get_device, range(count.value))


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
    modes = {name: None for arch in shipped.archs for name in shipped.variants(arch)}
    probed = set()
    for device in devices():
        try:
            variants = shipped.variants_on(device)
        except UnsupportedError:
            continue
        for name, variant in variants.items():
            if modes[name] is None and variant.kernel.shared_bytes <= device.gpu.shared_bytes:
                modes[name] = modes_of(variant, device)
        probed |= probed_modes(device)
    print(json.dumps({**modes, "tw.TensorMap": sorted(probed)}))


if __name__ == "__main__":
    main()
