"""A layout that no peer has exercised could be misread alike by a kernel of ours and by the emulator."""

import json
import re
import subprocess
import sys

import pytest

from emulator.api import ROOT, environment
from emulator.calibration.outcomes import calibrated_modes


def from_the_specification_only():
    """The exceptions are kept in the docs, where users can see them: in backquotes, in one paragraph."""
    page = (ROOT / "docs/internals/emulator.md").read_text()
    paragraph = page[page.index("From the specification only:") :].split("\n\n")[0]
    return set(re.findall(r"`([^`]+)`", " ".join(paragraph.split())))


def modes_by_shipped_variant(scope):
    settings = environment(gpus="a100:2,l40s:2,h100:2,b200:2,thor:2,rtx5090:2", checks="off")
    child = subprocess.run(
        [sys.executable, "-m", "tests.emulator.calibration.shipped_modes", scope],
        cwd=ROOT,
        env=settings,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize("scope", ["--kinds", pytest.param("--all", marks=pytest.mark.exhaustive)])
def test_every_shipped_mode_is_calibrated(scope):
    shipped_modes = modes_by_shipped_variant(scope)
    assert [name for name, modes in shipped_modes.items() if modes is None] == [], (
        "no emulated GPU runs these"
    )
    assert any(shipped_modes.values())

    allowed = calibrated_modes() | from_the_specification_only()
    users = {mode: name for name, modes in shipped_modes.items() for mode in modes}
    uncalibrated = {mode: name for mode, name in users.items() if mode not in allowed}
    assert uncalibrated == {}, "add a peer's kernel that uses each of these to emulator/calibration/cases.py"
    assert from_the_specification_only() <= users.keys() - calibrated_modes(), "the docs list is out of date"
