"""TILEWRIGHT_PDL, as the emulator's records of launches show it."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os
import tilewright as tw
from emulator.api import hooks

x = tw.zeros((64, 64), "bfloat16")
out = tw.linear(x, x)
os.environ = None  # no later call may read it
for _ in range(2):
    tw.linear(x, x, out=out)
tw.plan(tw.linear, x, x)(x, x).numpy()
print(*(launch.programmatic for launch in hooks().take_launches()))
"""


def run_with(setting):
    environment = os.environ | {"TILEWRIGHT_PDL": setting}
    return subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("setting", "overlaps"), [("0", False), ("1", True), ("", True)])
def test_the_switch_holds_for_first_repeat_and_planned_calls(emulator, hopper, setting, overlaps):
    child = run_with(setting)
    assert child.stdout.split() == [str(overlaps)] * 4, child.stderr


def test_a_bad_value_is_named():
    assert "ShapeError: TILEWRIGHT_PDL is 'off'; it must be 0" in run_with("off").stderr
