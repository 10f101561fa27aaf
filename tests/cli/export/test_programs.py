"""Exports in programs that have no Python."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from emulator import api
from tests.cli.export.exporting import CC, CUDA_INCLUDE, EXAMPLES, export, run
from tests.support.paths import ROOT
from tilewright.runtime.archive import SOURCES

HERE = ROOT / "tests/cli/export"
DRIVER = [f"-L{api.LIBRARY.parent}", "-l:libcuda.so.1"]
PRINTED = "x is now 34\ntw_mlp_norm: tokens is 1000; it must be from 0 to 40\n"


@pytest.mark.parametrize(
    ("gpu", "counts"),
    [
        ("h100", "1 7 40"),
        pytest.param("a100", "1 7 40", marks=pytest.mark.exhaustive),
        *(
            pytest.param(gpu, "16 17 2 33 29 3", marks=pytest.mark.exhaustive)
            for gpu in ("h100", "a100", "b200", "rtx5090")
        ),
    ],
)
def test_a_decoder_layer_gives_the_bits_of_the_python_calls(gpu, counts, tmp_path):
    counts, emulated = counts.split(), api.environment(gpus=gpu)
    assert export(EXAMPLES / "decoder.csv", tmp_path, "--gpu", gpu) == 0
    run(*CC, "-O2", "-c", "tw_decoder.c", cwd=tmp_path)
    run(*CC, "-I.", "-isystem", CUDA_INCLUDE, HERE / "decoder.c", "tw_decoder.o", *DRIVER, cwd=tmp_path)
    run(sys.executable, HERE / "decoder.py", *counts, cwd=tmp_path, env=emulated)
    run("./a.out", *counts, cwd=tmp_path, env=emulated)

    assert f'"{(tmp_path / "packing").read_text()}"' in (tmp_path / "tw_decoder.h").read_text()
    for tokens in counts:
        expected = (tmp_path / f"expected.{tokens}").read_bytes()
        assert 1 < np.frombuffer(expected, bfloat16).astype(float).std() < 10
        assert {path.read_bytes() for path in tmp_path.glob(f"result.{tokens}.*")} == {expected}


def commands_of_the_manual(compiler):
    page = (ROOT / "docs/guide/export.md").read_text()
    (block,) = (one for one in re.findall(r"(?:^    .*\n)+", page, re.M) if f"    {compiler} " in one)
    return [shlex.split(line) for line in block.splitlines()]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A folder in which the manual's commands have built the C example."""
    folder = tmp_path_factory.mktemp("example")
    (folder / "examples").symlink_to(ROOT / "examples")
    (_, *exporting), *compiling, _ = commands_of_the_manual("cc")
    in_process = (
        "import runpy, sys, tests.support.cubins; runpy.run_module('tilewright', run_name='__main__')"
    )
    no_driver = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    run(sys.executable, "-c", in_process, *exporting[2:], cwd=folder, env=no_driver)
    for command in compiling:
        run(*command, cwd=folder, env=os.environ | {"LIBRARY_PATH": str(api.LIBRARY.parent)})
    return folder


def test_the_c_example(example):
    assert run("build/mlp/from_c", cwd=example, env=api.environment(gpus="h100")) == PRINTED
    needed = re.findall(r"NEEDED.*\[(lib.*?)\.", run("readelf", "-d", "build/mlp/from_c", cwd=example))
    assert {"libc", "libcuda"} <= set(needed) <= {"libc", "libcuda", "libdl"}


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
def test_the_rust_example(example):
    compiling, running = commands_of_the_manual("rustc")
    run(*compiling, "-D", "warnings", "-L", api.LIBRARY.parent, cwd=example)
    assert run(*running, cwd=example, env=api.environment(gpus="h100")) == PRINTED


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            {"gpus": "a100"},
            r"the GPU is NVIDIA A100.* \(compute capability 8.0, 108 SMs\); the plans are for ",
        ),
        ({"gpus": "h100:114"}, r"9.0, 114 SMs\); the plans are for NVIDIA H100 80GB HBM3 \(9.0, 132 SMs\)"),
        ({"driver_version": 12080}, "the driver supports CUDA 12.8 and the kernels need 13.0"),
    ],
)
def test_another_gpu_or_an_old_driver_is_refused(example, setting, message):
    done = subprocess.run(
        example / "build/mlp/from_c", env=api.environment(**setting), capture_output=True, text=True
    )
    assert done.returncode == 1 and re.search(message, done.stderr), done.stderr


def test_cpp_may_link_two_exports_and_start_without_a_driver(example, tmp_path):
    assert export("name,op,m,n\nsum,add,4,8", tmp_path, "--gpu", "h100", "--name", "other") == 0
    (tmp_path / "main.cpp").write_text(
        '#include <cstdio>\n#include "tw_mlp.h"\n#include "tw_other.h"\n'
        'int main() { int status = tw_mlp_load(nullptr); std::printf("%d %s|%s", status, tw_mlp_message(), '
        "tw_other_message()); }\n"
    )
    mlp = example / "build/mlp"
    run(*CC, "-c", "tw_other.c", cwd=tmp_path)
    run("c++", *CC[2:], f"-I{mlp}", "main.cpp", "tw_other.o", mlp / "tw_mlp.o", "-ldl", cwd=tmp_path)
    (tmp_path / "libcuda.so.1").touch()
    printed = run("./a.out", cwd=tmp_path, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert re.fullmatch(r"4 no NVIDIA driver was found \(.*libcuda.so.1.*\)\|", printed)


def test_the_drivers_types_are_those_of_cuda_h(tmp_path):
    text = (SOURCES / "driver_types.h").read_text()
    types = sorted(set(re.findall(r"\b(?:CU[a-z]|cuuint)\w+", text)) - {"CUtensorMap"})
    config_fields = re.findall(r"(\w+)[,;]", re.search(r"\{([^{}]*)\} CUlaunchConfig", text)[1])
    facts = [
        *re.findall(r"\bCU(?:DA)?_\w+", text),
        *(f"{measure}({name})" for name in types for measure in ("sizeof", "_Alignof")),
        *(f"offsetof(CUlaunchConfig, {field})" for field in config_fields),
        "offsetof(CUlaunchAttribute, value.clusterDim.z)",
        "offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed)",
    ]
    prints = "".join(f'printf("{fact} %zu\\n", (size_t){fact});\n' for fact in facts)
    (tmp_path / "facts.c").write_text(f"#include <stddef.h>\n#include <stdio.h>\nint main() {{{prints}}}")
    printed = []
    for header in (SOURCES / "driver_types.h", CUDA_INCLUDE / "cuda.h"):
        run("cc", "-include", header, "facts.c", cwd=tmp_path)
        printed.append(run("./a.out", cwd=tmp_path))
    assert len(facts) > 50 and printed[0] == printed[1]
