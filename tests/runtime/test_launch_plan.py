"""A launch plan is plain data, and making one takes no driver."""

import pickle

import tilewright as tw
from emulator.api import environment
from tests.runtime.support import run_python
from tilewright.core.arguments import Address
from tilewright.core.layout import Layout
from tilewright.dtypes import BFLOAT16
from tilewright.ops.attention import ATTENTION
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.launch_plan import make_plan

WITHOUT_A_DRIVER = """
import pickle, sys
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.hardware import GPUS
from tilewright.runtime.launch_plan import make_plan

plan = make_plan(MatmulRow(m=4096, n=4096, k=4096).call(), GPUS["h100"])
assert "libcuda" not in open("/proc/self/maps").read()
print(pickle.dumps(plan).hex())
"""


def test_a_plan_is_made_without_the_driver_and_can_be_stored():
    plan = pickle.loads(bytes.fromhex(run_python("-c", WITHOUT_A_DRIVER, env=environment(gpus="")).stdout))
    (launch,) = plan.launches
    assert launch.cubin.startswith("matmul_sm90a_bf16") and 0 < launch.blocks <= 132
    assert [(slot.name, slot.written) for slot in plan.slots] == [
        ("a", False),
        ("b", False),
        ("bias", False),
        ("residual", False),
        ("out", True),
    ]
    assert {spec.address for spec in launch.maps.values()} == {Address(0), Address(1), Address(4)}
    # What each call fills in is left blank.
    for places, nbytes in ((launch.relocations, 8), (launch.maps, 128)):
        assert all(launch.arguments[at : at + nbytes] == bytes(nbytes) for at in places)


def test_it_says_what_a_call_launches(emulator):
    shapes = (1, 4, 1, 64), (1, 1, 4096, 64), (1, 1, 4096, 64)
    call = ATTENTION.describe(*(Layout.dense(BFLOAT16, shape) for shape in shapes), return_lse=True)
    plan = make_plan(call, get_device(0).gpu)
    assert [slot.name for slot in plan.slots if slot.written][:2] == ["out", "lse"]
    tw.attention(*(tw.zeros(shape, "bfloat16") for shape in shapes), return_lse=True)
    assert [launch.kernel for launch in emulator.take_launches()] == list(plan.kernels) != []
