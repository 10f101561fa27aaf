"""Runs the peers' kernels for one kind of GPU, and prints an outcome a line as JSON.

    export LD_LIBRARY_PATH=build/emulator EMULATOR_GPUS=h100:4
    build/peers/triton/bin/python -m emulator.calibration.run h100:4

A second argument keeps only the cases whose names contain it. On a GPU, leave out the two variables.
"""

import importlib
import json
import sys
import traceback

import numpy as np
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils

from emulator.api import SCHEDULES, hooks
from emulator.calibration.cases import CASES
from emulator.calibration.device import DeviceArray, capability

# The status by which test harnesses know a run that was skipped.
SKIPPED_STATUS = 77


class DriverWithoutTorch(CudaDriver):
    """Triton 3.6 asks torch for the device and the stream, and does not start without its CUDA build."""

    def __init__(self):
        self.utils, self.launcher_cls = CudaUtils(), CudaLauncher
        self.get_current_device, self.get_current_stream = lambda: 0, lambda device: 0
        self.get_device_capability = lambda device: capability()


def peer(module):
    """Imported when a case needs it, so that a Triton which lacks one feature still runs the other cases."""
    return importlib.import_module(f"emulator.calibration.{module}")


def require(instruction, compiled):
    """A case that is there for one instruction proves nothing without it."""
    if instruction not in compiled.asm["ptx"]:
        raise NotImplementedError(f"it emits no {instruction}")


def launch(case, *arrays):
    match case.kernel:
        case "cutlass" | "cute":
            peer("cutlass_matmul").matmul(*arrays, case=case)
        case "triton_tma":
            accumulator = getattr(tl, case.accumulator)
            peer("triton_matmul").matmul(*arrays, layout=case.layout, tile=case.tile, accumulator=accumulator)
        case "triton_specialised":
            require("brx.idx", peer("triton_matmul").matmul_in_specialised_warps(*arrays, tile=case.tile))
        case "triton_registers":
            if hooks() and triton.__version__.startswith("3.6."):
                raise NotImplementedError("its loop overwrites the registers of A while a wgmma reads them")
            peer("triton_matmul").matmul_through_registers(*arrays, tile=case.tile)
        case "triton_plain":
            peer("triton_plain").matmul(*arrays, layout=case.layout, tile=case.tile, stages=case.stages)
        case "triton_attention":
            peer("triton_attention").attend(*arrays, tile=case.tile)
        case "gluon_tensor_memory":
            peer("gluon_tensor_memory").matmul(
                *arrays,
                layout=case.layout,
                tile=case.tile,
                blocks=case.blocks,
                move=case.move,
                a_in_tensor_memory=case.a_in_tensor_memory,
            )
        case "gluon_multicast":
            peer("gluon_multicast").copy(*arrays, tile=case.tile)
        case "gluon_im2col":
            peer("gluon_im2col").unfold(*arrays, case=case)
        case "triton_copy":
            peer("triton_plain").copy(*arrays, tma=case.tma, tile=case.tile)
        case "triton_tf32_copy":
            peer("triton_plain").copy(*arrays, tma=case.tma, tile=case.tile, round_f32_to_tf32=True)
        case "triton_sine":
            require("mad.lo.cc", peer("triton_plain").sine[1,](*arrays, *arrays[0].shape))


def what_goes_wrong(case):
    inputs, expected = case.inputs_and_result()
    unwritten = 255 if expected.dtype.kind == "u" else np.nan
    try:
        out = DeviceArray.from_numpy(np.where(np.isnan(expected), 0, unwritten).astype(expected.dtype))
        launch(case, *map(DeviceArray.from_numpy, inputs), out)
        found = out.numpy()
        wrong = np.argwhere((found != expected) & ~(np.isnan(found) & np.isnan(expected)))
    except RuntimeError as error:
        if "CUDA" not in str(error):
            raise  # from Triton's compiler, so no kernel ran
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


def gist_of(error):
    return (
        str(error.__cause__ or error).strip().rpartition("\n")[2].partition(" (")[0] or type(error).__name__
    )


def main(gpu, part_of_name=""):
    status = 0
    if not CudaDriver.is_active():
        triton.runtime.driver.set_active(DriverWithoutTorch())
    for case in (case for case in CASES if case.gpu == gpu and part_of_name in case.name):
        try:
            for outcome in outcomes(case):
                print(json.dumps({"case": case.name, **outcome}), flush=True)
        except Exception as error:
            # A GPU machine may have another Triton, which lacks a feature or cannot compile some kernels.
            traceback.print_exc(limit=-1)
            reason = f"Triton {triton.__version__}: {gist_of(error)}"
            print(json.dumps({"case": case.name, "skipped": reason}), flush=True)
            status = SKIPPED_STATUS
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
