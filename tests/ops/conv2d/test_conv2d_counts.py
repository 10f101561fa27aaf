"""What a convolution reads, multiplies and stores, by the emulator's counters."""

import pytest

import tilewright as tw
from generator import WORKLOADS
from tilewright.measure import workload
from tilewright.ops.conv2d.samples import ConvRow
from tilewright.runtime.arrays import creation
from tilewright.runtime.cuda import streams


def counted(emulator, device, **columns):
    call = ConvRow(**columns).call()
    arrays = [creation.allocate(layout, device, streams.LEGACY) for layout in call.operands[:2]]
    plan = tw.plan(tw.conv2d, *arrays, **call.options)
    with emulator.options(checks="off"):
        plan(*arrays)
    return plan, emulator.take_launches()


def test_a_stem_multiplies_windows_of_224(emulator, device):
    sizes = {"height": 64, "width": 64, "in_channels": 3, "out_channels": 64}
    _, launches = counted(emulator, device, **sizes, filter=7, stride=2, padding=3)
    assert sum(launch.tensor_flops for launch in launches) == 2 * 32 * 32 * 64 * 224


def test_nchw_is_read_once_and_written_once_by_its_copies(emulator, device):
    sizes = {"batch": 4, "height": 16, "width": 16, "in_channels": 64, "out_channels": 128}
    plan, (operands, _, out) = counted(emulator, device, **sizes, filter=3, padding=1, layout="nchw")
    nbytes = [2 * 1024 * 64, 2 * 128 * 64 * 9, 2 * 1024 * 128]
    assert [launch.global_bytes_read for launch in (operands, out)] == [sum(nbytes[:2]), nbytes[2]]
    assert plan.workspace_bytes == sum(nbytes)


@pytest.mark.parametrize("entry", workload.read([WORKLOADS / "conv2d.csv"]), ids=lambda entry: entry.name)
def test_no_row_stores_its_windows(entry):
    call = entry.row.call()
    operand_bytes = sum(layout.span[1] for layout in call.operands[:2])
    assert call.lower().scratch_bytes <= (1.4 * operand_bytes if entry.row.filter == 7 else 0)
