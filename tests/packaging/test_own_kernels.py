"""KERNELS=: the worked example goes into a wheel, and runs from it."""

import re
import shutil
import zipfile
from types import SimpleNamespace

import pytest

from emulator.api import environment
from generator import BuildError
from generator.inputs import own_kernels
from tests.runtime.support import run_python
from tests.support.paths import ROOT
from tilewright import Error, aliases, registry
from tilewright.core.layout import Layout
from tilewright.dtypes import FLOAT16
from tilewright.hardware import ARCHS
from tilewright.runtime.op import Op

EXAMPLE = ROOT / "examples/own_kernels"
# The example of release 0.1, unchanged.
RELEASED = ROOT / "tests/generator/data/released_kernels"

USE = """
import numpy as np, tilewright as tw
from tilewright.contrib.transpose import transpose
x = np.arange(100 * 136, dtype=np.float32).reshape(100, 136)
assert (transpose(x) == x.T).all()
on_device, out = tw.asarray(x), tw.zeros((136, 100), "float32")
plan = tw.plan(transpose, on_device)
plan(on_device, out=out)
assert (out.numpy() == x.T).all() and (tw.add(x, x) == 2 * x).all()
print(*plan.kernels)
"""
COUNT_CONFLICTS = """
from emulator.api import hooks
print(*(launch.bank_conflicts for launch in hooks().take_launches() if "transpose" in launch.kernel))
"""


@pytest.fixture(scope="module", params=[EXAMPLE, RELEASED], ids=["today", "released"])
def run(request, tmp_path_factory):
    """Python, with the unpacked wheel in place of the tests' package and the source folder gone."""
    folder = tmp_path_factory.mktemp("own")
    source = shutil.copytree(request.param, folder / "mine")
    (folder / "my.csv").write_text("op,m,n\ntranspose,4096,4096\n")
    choices = ("--archs", "sm_90a", "--kernels", source, "--workload", folder / "my.csv")
    generate = ("-m", "tests.support.narrow", "^transpose|^add")
    assert "skipped" not in run_python(*generate, *choices, "--output", folder / "cubins").stdout
    shutil.rmtree(source)
    run_python("-m", "generator.package", "--cubins", folder / "cubins", "--dist", folder / "dist")
    (wheel,) = (folder / "dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    env = environment(gpus="h100:4") | {"PYTHONPATH": f"{folder / 'site'}:{ROOT}"}
    return lambda *arguments: run_python(*arguments, env=env).stdout


def test_the_op_runs_and_plans_beside_the_built_in_ones_without_bank_conflicts(run):
    assert run("-c", USE + COUNT_CONFLICTS).splitlines() == ["transpose_sm90a_64x64", "0 0"]


def test_check_and_explain_find_it(run):
    assert "1 of 1 kernels passed" in run("-m", "tilewright", "check", "--only", "transpose")
    assert "runs transpose_sm90a_64x64: 6 blocks" in run(
        "-m", "tilewright", "explain", "transpose", "m=128", "n=192"
    )


def test_sources_are_copied_but_no_environment_or_hidden_folder(tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "mine")
    for name in ("util.h", "parts/a.cuh", "notes.txt", ".git/hook.py", "env/pyvenv.cfg", "env/lib/six.py"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    try:
        own_kernels.adopt(str(source))
        own_kernels.copy_beside(tmp_path / "cubins")
    finally:
        own_kernels.adopt("")
    copied = {path.name for path in (tmp_path / "cubins").rglob("*.*")}
    assert copied == {"transpose.py", "transpose.cu.j2", "util.h", "a.cuh"}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (None, "must be a folder"),
        ({"_shared.py": ""}, "holds no Python module"),
        ({"add.py": ""}, "add is the name of a built-in op"),
        ({"mine.py": "SAMPLES = 1"}, "mine.py must define SPACE"),
        ({"other.py": "SPACE = 1"}, "other.py must define SAMPLES"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, files, words):
    for name, text in (files or {}).items():
        (tmp_path / name).write_text(text)
    try:
        with pytest.raises((BuildError, Error), match=re.escape(words)):
            own_kernels.adopt(str(tmp_path if files else tmp_path / "absent"))
    finally:
        own_kernels.adopt("")
    assert "mine" not in registry.spaces()


def test_released_names_beyond_the_example():
    from tilewright.runtime.kernel import Companion, Kernel
    from tilewright.samples import Samples

    class Old(Kernel):
        name = threads = shared_bytes = refusals = cost = launches = None
        programmatic, companions = False, (Companion,)

    old = Old(ARCHS["sm_90a"])
    assert (old.pdl, old.auxiliaries) == (False, (Companion,))
    assert Samples(row=None, trials=len, reference=None).cases is len
    assert aliases.space_in(SimpleNamespace(floor=min, candidates=max))[:2] == (max, min)


def test_a_released_example_program_finds_its_device():
    program = "from tilewright.runtime.device import get_device; print(get_device(0).name)"
    assert "H100" in run_python("-c", program, env=environment(gpus="h100:4")).stdout


def test_an_op_takes_its_released_arguments():
    registry.spaces()

    def copy(x, *, out=None, config=None): ...

    def state(x, out):
        return aliases.Statement(x.layout, [])

    x = Layout.dense(FLOAT16, (2, 3))
    for op in (Op(copy, state=state, public=False), Op(copy, state, False)):
        assert not op.public and op.describe(x).state().results == [x]
