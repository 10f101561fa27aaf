"""Kernels built with CUDA=12, on the drivers that they are for."""

import pytest

from emulator.api import environment
from generator.compile import compiler
from generator.compile.publish import publish
from generator.compile.toolchain import toolchain_for
from tests.runtime.support import hopper_matmul_kernels, run_python

PROGRAM = """
import pathlib, sys
import numpy as np
import tilewright as tw
from emulator.api import hooks
from tilewright.runtime.library import Library

library = Library(pathlib.Path(sys.argv[1]))
(variant,) = (one for one in library.variants(library.archs[0]).values() if one.kernel.auxiliaries)
x = np.ones((64, 64), np.float16)
print((tw.matmul(x, x, config=variant) == 64).all(), hooks().take_launches()[0].programmatic)
"""


@pytest.mark.parametrize("version, programmatic", [(12000, False), (12020, False), (12030, True)])
def test_launches_overlap_only_where_a_graph_could_hold_them(tmp_path, version, programmatic):
    tools = toolchain_for("12")
    publish(tmp_path / "cubins", compiler.compile_all(hopper_matmul_kernels(), tools), tools)
    child = run_python("-c", PROGRAM, tmp_path / "cubins", env=environment(driver_version=version))
    assert child.stdout.split() == ["True", str(programmatic)]
