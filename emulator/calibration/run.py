"""Runs the peers' kernels for one kind of GPU, and prints an outcome a line as JSON.

    export LD_LIBRARY_PATH=build/emulator EMULATOR_GPUS=h100:4
    build/peers/triton/bin/python -m emulator.calibration.run h100:4

A second argument keeps only the cases whose names contain it. On a GPU, leave out the two variables.
"""

import json
import sys
import traceback

import numpy as np
import triton
import triton.language as tl

from emulator.api import SCHEDULES, hooks
from emulator.calibration import (
    cutlass_matmul,
    gluon_im2col,
    gluon_multicast,
    gluon_tensor_memory,
    triton_attention,
    triton_matmul,
    triton_plain,
)
from emulator.calibration.cases import CASES
from emulator.calibration.device import DeviceArray

# The status by which test harnesses know a run that was skipped.
SKIPPED_STATUS = 77


def launch(case, *arrays):
    match case.kernel:
        case "cutlass" | "cute":
            cutlass_matmul.matmul(*arrays, case=case)
        case "triton_tma":
            accumulator = getattr(tl, case.accumulator)
            triton_matmul.matmul(*arrays, layout=case.layout, tile=case.tile, accumulator=accumulator)
        case "triton_registers":
            triton_matmul.matmul_through_registers(*arrays, tile=case.tile)
        case "triton_plain":
            triton_plain.matmul(*arrays, layout=case.layout, tile=case.tile, stages=case.stages)
        case "triton_attention":
            triton_attention.attend(*arrays, tile=case.tile)
        case "gluon_tensor_memory":
            gluon_tensor_memory.matmul(
                *arrays,
                layout=case.layout,
                tile=case.tile,
                blocks=case.blocks,
                move=case.move,
                a_in_tensor_memory=case.a_in_tensor_memory,
            )
        case "gluon_multicast":
            gluon_multicast.copy(*arrays, tile=case.tile)
        case "gluon_im2col":
            gluon_im2col.unfold(*arrays, case=case)
        case "triton_copy":
            triton_plain.copy(*arrays, tma=case.tma, tile=case.tile)


def what_goes_wrong(case):
    inputs, expected = case.inputs_and_result()
    unwritten = 255 if expected.dtype.kind == "u" else np.nan
    try:
        out = DeviceArray.from_numpy(np.where(np.isnan(expected), 0, unwritten).astype(expected.dtype))
        launch(case, *map(DeviceArray.from_numpy, inputs), out)
        found = out.numpy()
        wrong = np.argwhere((found != expected) & ~(np.isnan(found) & np.isnan(expected)))
    except RuntimeError as error:
        return str(error)
    if len(wrong):
        return f"{len(wrong)} of {expected.size} elements are wrong, the first at {wrong[0].tolist()}"
    return None


def outcomes(case):
    emulator = hooks()
    if emulator is None:
        yield {"schedule": "gpu", "error": what_goes_wrong(case), "modes": []}
        return
    for schedule in SCHEDULES:
        with emulator.options(schedule=schedule, checks="lenient", execute=True):
            error = what_goes_wrong(case)
        cause = emulator.take_fault()
        modes = sorted({mode for record in emulator.take_launches() for mode in record.modes})
        yield {"schedule": schedule, "error": error and f"{error}\n{cause}", "modes": modes}


def main(gpu, part_of_name=""):
    status = 0
    for case in (case for case in CASES if case.gpu == gpu and part_of_name in case.name):
        try:
            for outcome in outcomes(case):
                print(json.dumps({"case": case.name, **outcome}), flush=True)
        except Exception:
            # A GPU machine may have another Triton, in which some kernels do not compile.
            traceback.print_exc(limit=-1)
            print(f"Triton {triton.__version__} could not run {case.name}", file=sys.stderr)
            status = SKIPPED_STATUS
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
