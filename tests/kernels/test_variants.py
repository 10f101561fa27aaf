"""Every shipped variant passes its own cases, and never makes shared memory take a second pass."""

import contextlib

import pytest

from emulator.api import SCHEDULES, hooks
from generator.compile import compiler
from generator.compile.publish import publish
from generator.compile.toolchain import toolchain_for
from tests.support.cubins import compile_ahead
from tilewright.cli.check import check_variant
from tilewright.core.traits import traits_of
from tilewright.runtime import library

# A histogram's banks are chosen by its data.
MAY_CONFLICT = ("grouped_matmul/expert_sort.cu.j2",)


def variants_on(device):
    variants = library.shipped().variants_on(device).values()
    return [variant for variant in variants if variant.kernel.shared_bytes <= device.gpu.shared_bytes]


def protocol_of(kernel):
    return traits_of(kernel).protocol


def arithmetic_of(kernel):
    return kernel.template, traits_of(kernel).arithmetic


def one_of_each(variants, kind_of):
    """The smallest variant of each kind."""
    chosen = {}
    for variant in sorted(variants, key=lambda variant: (variant.kernel.shared_bytes, variant.kernel.name)):
        chosen.setdefault(kind_of(variant.kernel), variant)
    return list(chosen.values())


def faults_of(variants, device, schedule):
    """On a GPU there is one schedule, and no counters."""
    emulator = hooks()
    if not emulator and schedule != SCHEDULES[0]:
        pytest.skip("needs the emulator")
    assert variants
    compile_ahead(variants)

    faults = {}
    with emulator.options(schedule=schedule) if emulator else contextlib.nullcontext():
        for variant in variants:
            name = variant.kernel.name
            if wrong := check_variant(variant, device):
                faults[name] = f"{wrong} {emulator.take_fault() if emulator else ''}"
            launches = emulator.take_launches() if emulator else []
            conflicts = sum(launch.bank_conflicts for launch in launches if launch.kernel == name)
            if conflicts and variant.kernel.template not in MAY_CONFLICT:
                faults.setdefault(name, f"{conflicts} bank conflicts")
    return faults


@pytest.mark.also_on_rtx
def test_each_template(device):
    assert faults_of(one_of_each(variants_on(device), protocol_of), device, SCHEDULES[0]) == {}


@pytest.mark.also_on_rtx
def test_each_layout_and_precision(device):
    variants = variants_on(device)
    checked = one_of_each(variants, protocol_of)
    others = [variant for variant in one_of_each(variants, arithmetic_of) if variant not in checked]
    assert faults_of(others, device, SCHEDULES[0]) == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_variant(device, schedule):
    compile_ahead(variants_on(device), to_ship=True)
    assert faults_of(variants_on(device), device, schedule) == {}


@pytest.mark.exhaustive
def test_every_variant_from_cuda_12(device, tmp_path):
    tools = toolchain_for("12")
    if library.shipped().arch_for(device.gpu).name not in tools.targets:
        pytest.skip("CUDA 12 lacks this architecture")
    kernels = [variant.kernel for variant in variants_on(device)]
    publish(tmp_path / "cubins", compiler.compile_all(kernels, tools), tools)
    variants = library.Library(tmp_path / "cubins").variants_on(device)
    assert faults_of(list(variants.values()), device, SCHEDULES[0]) == {}
