"""The tests' package compiles a kernel when it is read, in any process, and from the present templates."""

import subprocess
import sys

import pytest

from emulator.environments import TORCH_PYTHON
from generator.compile import render
from tests.support import cubins
from tests.support.paths import CUBINS
from tilewright.runtime import library

READ = """
import sys
from tilewright.runtime import library
shipped = library.shipped()
sys.stdout.buffer.write(shipped.variants(shipped.archs[0])[sys.argv[1]].read())
"""


@pytest.fixture
def variant():
    shipped = library.shipped()
    return next(one for one in shipped.variants(shipped.archs[0]).values() if one.kernel.op == "add")


def test_setting_up_compiles_nothing():
    assert [path.name for path in CUBINS.iterdir()] == [library.MANIFEST]


@pytest.mark.parametrize("python", [sys.executable, TORCH_PYTHON], ids=["ours", "a peer's"])
def test_another_process_reads_the_same_cubin(variant, python):
    image = subprocess.check_output([python, "-c", READ, variant.kernel.name])
    assert image.startswith(b"\x7fELF") and image == variant.read()


def test_an_edit_of_the_source_is_in_the_next_cubin_that_is_read(variant, monkeypatch):
    assert b"an edit" not in variant.read()
    source = render.render(variant.kernel)
    edited = source._replace(text=f'{source.text}\n__device__ char mark[] = "an edit";\n')
    monkeypatch.setattr(cubins, "render", lambda kernel: edited)
    assert b"an edit" in variant.read()
