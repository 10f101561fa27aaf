"""The wheel holds no dead weight: some call selects each variant."""

import dataclasses
import functools
import itertools

import pytest

from generator import WORKLOADS
from tilewright import registry
from tilewright.config import PRESETS, UNCONSTRAINED, Config
from tilewright.core.kernel import AuxiliaryKernel, Workspace
from tilewright.dtypes import HALF_DTYPES
from tilewright.errors import Error
from tilewright.hardware import GPUS
from tilewright.measure import workload
from tilewright.runtime import library, selection

CONFIGS = (UNCONSTRAINED, *PRESETS.values(), Config(tma=False), Config(async_copy=False))


@functools.cache
def workload_rows():
    return [entry.row for entry in workload.read([WORKLOADS])]


def calls_for(kernel, gpu):
    """Its cases, then the workload's rows in its dtype and layout."""
    of_op = registry.samples_of(kernel.op)
    yield from of_op.cases(kernel, gpu)
    settings = kernel.settings
    own = {
        "dtype": settings.dtype,
        "layout": settings.layout,
        "precision": "tf32" if settings.tf32 else "strict",
    }
    own["head_dim"] = vars(kernel).get("head_dim")
    own["head_dim_v"] = getattr(kernel, "head_dim_v", None)
    changes = {name: value for name, value in own.items() if value and name in of_op.row.columns()}

    def adapted(row):
        """Quantised weights have their own layout and precision, and take only 16-bit activations."""
        if not getattr(row, "weights", None):
            return dataclasses.replace(row, **changes)
        return dataclasses.replace(row, dtype=settings.dtype) if settings.dtype in HALF_DTYPES else row

    rows = (adapted(row) for row in workload_rows() if isinstance(row, of_op.row))
    yield from (row.call() for row in dict.fromkeys(rows))


def launched_by(call, config, gpu, variants):
    try:
        picks = [
            (selection.rank(problem, gpu, variants, config)[0].variant.kernel, problem)
            for problem in call._replace(config=config).lower().problems
        ]
    except Error:
        return set()
    return {one.kernel for kernel, problem in picks for one in kernel.launches(problem, gpu, Workspace(0))}


@pytest.mark.parametrize("arch", library.shipped().archs, ids=str)
def test_a_call_selects_each_variant_without_naming_its_sizes(arch):
    shipped = library.shipped()
    variants = list(shipped.variants(arch).values())
    gpus = [gpu for gpu in GPUS.values() if gpu.target == arch.name]
    unselected = {variant.kernel for variant in variants}
    for kernel in (variant.kernel for variant in variants if not isinstance(variant.kernel, AuxiliaryKernel)):
        configs = [config for config in CONFIGS if not config._unmet_by(kernel)]
        rivals = [variant for variant in variants if variant.kernel.op == kernel.op]
        for gpu, config in itertools.product(gpus, configs):
            for call in calls_for(kernel, gpu):
                if unselected.isdisjoint((kernel, *kernel.auxiliaries)):
                    break
                unselected -= launched_by(call, config, gpu, rivals)
    assert sorted(kernel.name for kernel in unselected) == []
