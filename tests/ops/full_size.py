"""Launches the default workload's rows at full size on device 0, and prints what happened as JSON."""

import json
import sys

import numpy as np

import tests.support.cubins  # noqa: F401 (kernels then compile in this process, and not in one each)
import tilewright as tw
from emulator.api import hooks
from generator import WORKLOADS
from tests.ops.support import kernels_of
from tilewright import registry
from tilewright.core.quantized import PackedWeight
from tilewright.measure import workload
from tilewright.runtime.arrays import creation
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import get_device


def launch(entry):
    call = entry.row.call()
    arrays = [layout and creation.allocate(layout, get_device(0), streams.LEGACY) for layout in call.operands]
    operands = dict(zip(call.op.operands, arrays, strict=True))
    operands |= {name: PackedWeight(operands[name], dtype) for name, dtype in call.packings.items()}
    if entry.op == "attention" and entry.row.is_varlen:
        chosen = registry.samples_of(entry.op).chosen_operands(call, np.random.default_rng(0))
        operands |= {
            name: tw.asarray(values, operands[name].dtype)
            for name, values in chosen.items()
            if operands[name] is not None
        }
    plan = tw.plan(call.op.function, **operands, **call.options)
    plan(**operands)
    kernels = kernels_of(plan, get_device(0))
    launches = hooks().take_launches()
    return {
        "place": entry.place,
        "launched": [one.kernel for one in launches],
        "templates": [kernel.template for kernel in kernels],
        "async_copy": kernels[0].settings.async_copy,
        "bytes_by_block": next(
            one for one in launches if not one.kernel.endswith("prepare")
        ).global_bytes_read_by_block,
    }


if __name__ == "__main__":
    entries = workload.read([WORKLOADS])
    print(json.dumps([launch(entry) for entry in entries if len(sys.argv) == 1 or entry.place in sys.argv]))
