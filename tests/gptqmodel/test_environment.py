"""Runs this folder in the environment that has gptqmodel."""

import subprocess
import sys

import pytest

from emulator.environments import GPTQMODEL_PYTHON
from tests.support.paths import ROOT


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.version_info < (3, 11), reason="transformers needs Python 3.11")
def test_with_real_gptqmodel():
    subprocess.run(
        [GPTQMODEL_PYTHON, "-m", "pytest", "-q", "--tb=short", "tests/gptqmodel"], cwd=ROOT, check=True
    )
