"""Some drivers set a bit in the tensor maps of small arrays that makes Blackwell fault."""

import pytest

import tilewright as tw
from emulator.api import environment
from tests.runtime.support import run_python
from tilewright.runtime._launcher import ffi, lib

BYTE, BIT = 10, 1 << 5  # bit 21 of the second 64-bit word


def print_which_maps_are_repaired():
    """The emulator's encoder is given the fault."""
    assert tw.is_available()
    encode = lib.tw_driver.cuTensorMapEncodeTiled

    @ffi.callback(ffi.typeof(encode))
    def faulty(encoded, *arguments):
        status = encode(encoded, *arguments)
        ffi.cast("uint8_t*", encoded)[BYTE] |= BIT
        return status

    lib.tw_driver.cuTensorMapEncodeTiled = faulty
    for device in range(4):
        maps = (tw.TensorMap.tiled(tw.empty((rows, 64), "float16", device), (8, 8)) for rows in (1023, 1024))
        print(*(int(not bytes(one)[BYTE] & BIT) for one in maps), sep="")


@pytest.mark.parametrize("version, on_hopper", [(13030, "10"), (13040, "00")])
def test_blackwells_maps_under_128_kib_are_repaired_whatever_the_driver(version, on_hopper):
    program = f"import {__name__} as test; test.print_which_maps_are_repaired()"
    child = run_python("-c", program, env=environment(gpus="h100,b200,thor,rtx5090", driver_version=version))
    assert child.stdout.split() == [on_hopper, "10", "10", "10"]
