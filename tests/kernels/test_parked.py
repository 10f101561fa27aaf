"""No kernel counts on a warp keeping pace: each warp in turn is held back while any other can run."""

import math

import pytest

from generator.compile import compiler
from generator.compile.publish import publish
from generator.compile.toolchain import toolchain_for
from tests.conftest import devices_by_arch
from tests.kernels.test_variants import faults_of, one_of_each, protocol_of, variants_on
from tilewright import registry
from tilewright.errors import DriverError
from tilewright.measure.case import Case, WrongResult, cases_launching
from tilewright.runtime import library

# Between them they have every template. Thor's are the B200's.
ARCHS = ("sm_120f", "sm_90a", "sm_100f")


def first_fault(emulator, variant, device, quick):
    """`quick` parks every third warp, which is at least one of each warpgroup, in the op's first case.

    That is the case in which a block goes through several tiles.
    """
    calls = cases_launching(variant, device)
    assert calls, f"no case launches {variant}"
    for call in calls[:1] if quick else calls:
        case, warp, warps = Case(call, device, "integers"), 0, 1
        while warp < warps:
            with emulator.options(schedule=f"parked:{warp}", checks="strict"):
                try:
                    case.attempt(call.config)
                except (WrongResult, DriverError) as error:
                    return f"parked:{warp}: {error} {emulator.take_fault()}"
            own = [launch for launch in emulator.take_launches() if launch.kernel == variant.kernel.name]
            warps = max(math.prod(one.cluster) * math.ceil(math.prod(one.block) / 32) for one in own)
            warp += 3 if quick else 1
    return None


def faults_of_parking(emulator, variants, device, quick):
    assert variants
    faults = {variant.kernel.name: first_fault(emulator, variant, device, quick) for variant in variants}
    return {name: fault for name, fault in faults.items() if fault}


def templates():
    """Each, with the first of ARCHS that ships it."""
    shipped, found = library.shipped(), {}
    for arch in sorted(shipped.archs, key=lambda arch: (*ARCHS, arch.name).index(arch.name)):
        for variant in shipped.variants(arch).values():
            found.setdefault(variant.kernel.template, arch.name)
    return sorted(found.items())


@pytest.mark.parametrize(("template", "arch"), templates())
def test_each_template_with_some_warps_parked(emulator, template, arch):
    device = devices_by_arch()[arch]
    own = (variant for variant in variants_on(device) if variant.kernel.template == template)
    # The templates that later architectures add give their warps different roles.
    chosen = one_of_each(own, (lambda kernel: template) if arch == ARCHS[0] else protocol_of)
    assert faults_of_parking(emulator, chosen, device, quick=True) == {}


def one_of_each_protocol(arch):
    """Of all that tuning may ship. A number of stages that no number of warps divides shows the most."""
    spaces = registry.spaces().values()
    kernels = [group[0] for space in spaces for group in space.valid_groups(arch)]
    kernels.sort(key=lambda one: ((one.settings.stages or 1).bit_count() == 1, one.shared_bytes, one.name))
    return list({protocol_of(kernel): kernel for kernel in reversed(kernels)}.values())


@pytest.mark.exhaustive
def test_each_protocol_with_each_warp_parked(emulator, device, tmp_path):
    tools, kernels = toolchain_for("13"), one_of_each_protocol(library.shipped().arch_for(device.gpu))
    publish(tmp_path / "cubins", compiler.compile_all(kernels, tools), tools)
    variants = library.Library(tmp_path / "cubins").variants_on(device)
    assert faults_of_parking(emulator, variants.values(), device, quick=False) == {}


@pytest.mark.exhaustive
def test_every_variant_with_some_warps_parked(emulator, device):
    assert faults_of(variants_on(device), device, "parked") == {}
