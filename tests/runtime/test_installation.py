"""Whatever is wrong with the machine or the wheel, importing works and a call says what to do."""

import json
import multiprocessing
import os
import re
import subprocess
import sys

import pytest

import tilewright as tw
from emulator.api import environment
from tests.runtime.support import assert_equal, device_case, isolated, linear_case, run_python
from tilewright.core.kernel import Kernel
from tilewright.runtime import library

ATTEMPT = """
import numpy as np, tilewright as tw
ones = np.ones((64, 64), np.float16)
for _ in range(2):
    try:
        print(tw.matmul(ones, ones)[0, 0])
    except tw.Error as error:
        print(f"{type(error).__name__}: {error}")
print(tw.is_available())
"""


def attempt(env, installed=None):
    """What a call says, which must be the same the second time, and whether tw.is_available()."""
    if installed:
        env = {**env, "PYTHONPATH": str(installed.parent)}
    first, second, available = run_python("-c", ATTEMPT, env=env).stdout.splitlines()
    assert first == second
    return first, available == "True"


def edit_manifest(installed, edit):
    path = installed / "cubins/manifest.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


def with_driver(folder, source=None):
    """An environment whose libcuda.so.1 is compiled from `source`, or is no library at all."""
    library = folder / "libcuda.so.1"
    library.touch()
    if source:
        subprocess.run(["cc", "-shared", "-xc", "-o", library, "-"], input=source.encode(), check=True)
    return {**os.environ, "LD_LIBRARY_PATH": str(folder)}


def test_importing_loads_neither_the_driver_nor_numpy():
    script = "import sys, tilewright; print(*sys.modules, open('/proc/self/maps').read())"
    loaded = run_python("-c", script, env=environment()).stdout
    assert "_launcher" in loaded
    assert not re.search(r"libcuda|numpy|ml_dtypes|\btorch\b", loaded)


def test_a_call_on_device_arrays_needs_no_numpy():
    script = """
import sys, tilewright as tw
x = tw.zeros((64, 64), "float16")
tw.matmul(x, x.T)
assert "numpy" not in sys.modules
"""
    run_python("-c", script)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "no NVIDIA driver was found .*: install one"),
        ("int cuDriverGetVersion(int* v) { *v = 11080; return 0; }", "supports CUDA 11.8 .* driver 580"),
        ("int cuDriverGetVersion(int* v) { *v = 13000; return 0; }", "lacks cuInit: reinstall"),
        ("int cuDriverGetVersion(int* v) { return 34; }", "the toolkit's stub"),
        ("int cuDriverGetVersion(int* v) { return 999; }", "cuDriverGetVersion failed with error 999"),
    ],
    ids=["none", "ancient", "incomplete", "stub", "broken"],
)
def test_without_a_working_driver(tmp_path, source, words):
    said, available = attempt(with_driver(tmp_path, source))
    assert re.match(f"DriverError: .*{words}", said) and not available


def test_a_bad_shape_is_reported_even_without_a_driver(tmp_path):
    script = "import numpy as np, tilewright as tw; tw.matmul(np.ones((2, 3), 'f2'), np.ones((4, 5), 'f2'))"
    assert (
        "ShapeError: a is (2, 3)" in run_python("-c", script, env=with_driver(tmp_path), check=False).stderr
    )


def test_without_a_gpu():
    said, available = attempt(environment(gpus=""))
    assert re.match("DriverError: .*found no GPU: check `nvidia-smi`", said) and not available


def test_with_a_driver_older_than_the_kernels():
    said, available = attempt(environment(driver_version=12040))
    assert re.match(r"DriverError: .*CUDA 12\.4 .*needs 13\.0.*driver 580.*CUDA=12", said) and not available


def test_without_this_gpus_architecture(installed):
    edit_manifest(installed, lambda manifest: manifest.update(variants={"sm_90a": []}))
    said, available = attempt(environment(gpus="a100"), installed)
    assert re.match(r"UnsupportedError: .*A100.* capability 8\.0 .* for sm_90a: (build|use) ", said)
    assert not available


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:1000]), "has 1000 bytes instead of"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "does not match its hash"),
        (lambda path: path.rename(f"{path}.xz"), "is damaged"),
    ],
    ids=["missing", "truncated", "altered", "compressed"],
)
def test_a_damaged_cubin_is_named(installed, damage, words):
    for path in installed.glob("cubins/sm_90a/*.cubin"):
        damage(path)
    said, _ = attempt(environment(), installed)
    assert re.match(rf"DriverError: {installed}/cubins/sm_90a/\w+\.cubin(\.xz)? {words}.*reinstall", said)


def test_a_python_that_cannot_read_a_wheels_kernels_is_told_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "lzma", None)
    with pytest.raises(tw.DriverError, match="built without lzma"):
        library._decompressed(b"", None)


@pytest.mark.parametrize("text", ["", "[]", "{}"])
def test_a_damaged_manifest_is_named(installed, text):
    (installed / "cubins/manifest.json").write_text(text)
    said, available = attempt(environment(), installed)
    assert re.match(r"DriverError: .*manifest\.json is missing or damaged", said) and not available


def tables_in(value):
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from tables_in(inner)
    if isinstance(value, dict):
        yield value


def test_a_manifest_that_lacks_any_key_works_or_is_named(tmp_path):
    """Nothing else may come of it. A choice with a default, when lost, names a cubin that is not there."""
    manifest = json.loads((library.shipped().folder / "manifest.json").read_text())
    kinds = {entry["kernel"]["class"]: entry for entry in manifest["variants"]["sm_90a"]}
    manifest |= {"variants": {"sm_90a": list(kinds.values())}, "gpus": manifest["gpus"][:1]}
    refused = set()
    for table in tables_in(manifest):
        for key in list(table):
            lost = table.pop(key)
            (tmp_path / "manifest.json").write_text(json.dumps(manifest))
            table[key] = lost
            try:
                damaged = library.Library(tmp_path)
                for arch in damaged.archs:
                    assert all(isinstance(one.kernel, Kernel) for one in damaged.variants(arch).values())
            except tw.DriverError as error:
                assert re.search(r"manifest\.json is .*damaged.*reinstall", str(error))
                refused.add(key)
    assert refused >= {"variants", "gpus", "capability", "kernel", "class", "arch", "dtype", "sha256"}


def in_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


@isolated(gpus="h100:4")
def test_a_fork_works_before_first_use_and_is_explained_after():
    def multiply():
        x, weight, expected = linear_case()
        assert_equal(tw.linear(x, weight), expected)

    in_fork(multiply)
    x, weight, expected = device_case()
    inherited = [tw.linear(x, weight)]
    tw.linear(x, weight, out=inherited[0])

    def fail():
        for call in (multiply, x.numpy, lambda: tw.linear(x, weight, out=inherited[0])):
            with pytest.raises(tw.DriverError, match="'spawn'"):
                call()
        assert not tw.is_available()
        sys.unraisablehook = lambda _: os._exit(1)
        inherited.clear()

    in_fork(fail)
    assert_equal(inherited[0], expected)


WATCHED = """
import os, sys
def watch(event, details):
    writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"):
        print(event, details, flush=True)
        os._exit(1)
sys.addaudithook(watch)
import numpy as np, tilewright as tw
result = tw.matmul(np.ones((int(sys.argv[1]), 88), np.float16), np.ones((88, 56), np.float16))
assert (result == 88).all()
"""


def test_eight_processes_need_no_home_and_no_compiler_and_write_nothing(installed, tmp_path):
    home = tmp_path / "home"
    home.mkdir(0o555)
    env = environment() | {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PATH": "",
        "PYTHONPATH": str(installed.parent),
    }
    children = [
        subprocess.Popen([sys.executable, "-B", "-c", WATCHED, str(rows)], env=env, cwd=home)
        for rows in range(37, 45)
    ]
    assert [child.wait() for child in children] == [0] * 8
    assert list(home.iterdir()) == []
