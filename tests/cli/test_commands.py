"""python -m tilewright info and explain."""

import os
import re
import signal
import subprocess
import sys

import pytest

import tilewright as tw
from emulator.api import environment
from tests.runtime.support import run_python
from tilewright.__main__ import main
from tilewright.hardware import ARCHS
from tilewright.runtime import library


def command(*words, **variables):
    return run_python("-m", "tilewright", *words, env=environment(**variables)).stdout


def test_info_names_the_kernels_the_driver_and_each_gpu():
    report = command("info", "--variants", gpus="h100,h100:4")
    hopper = library.shipped().variants(ARCHS["sm_90a"])
    assert f"tilewright {tw.__version__}" in report and "driver: CUDA 13.0" in report
    assert f"sm_90a: {len(hopper)} kernels" in report and set(hopper) <= set(report.split())
    assert re.search(r"device 1: .*H100.*, 4 SMs, compute capability 9\.0; runs the sm_90a kernels", report)


@pytest.mark.parametrize(
    ("variables", "words"), [({"gpus": ""}, "found no GPU"), ({"driver_version": 12040}, "driver 580")]
)
def test_info_says_why_nothing_can_run(variables, words):
    assert re.search(f"cannot run: .*{words}", command("info", **variables))


@pytest.mark.parametrize(("m", "n", "k"), [(16, 4096, 4096), (4096, 4096, 4096), (300, 200, 64)])
def test_explain_names_the_kernels_that_a_plan_runs(capsys, m, n, k):
    assert main(["explain", "matmul", f"m={m}", f"n={n}", f"k={k}", "dtype=bfloat16"]) == 0
    plan = tw.plan(tw.linear, tw.empty((m, k), "bfloat16"), tw.empty((n, k), "bfloat16"))
    assert tuple(re.findall(r"^runs (\w+):", capsys.readouterr().out, re.MULTILINE)) == plan.kernels


@pytest.mark.parametrize("choice", [(), ("--gpu", "h100")])
def test_explain_needs_no_gpu_and_calls_its_times_modelled(choice):
    report = command("explain", "matmul", "m=16", "n=4096", "k=4096", *choice, gpus="")
    assert "H100" in report and "runs matmul_sm90a_bf16" in report
    assert all("modelled" in line for line in report.splitlines() if " us " in line)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("m=1 n=8", "k is missing"),
        ("n=8", "m, k are missing"),
        ("m=1 n=8 k=8 q=2", "'q=2' must be column=value"),
        ("m=1 m=2 n=8 k=8", "'m=2' must be column=value, once"),
        ("m=-1 n=8 k=8", "m is '-1'"),
        ("m=1000000000 n=1000000000 k=8", "an array holds at most 16 TiB"),
        ("m=1 n=8 k=8 dtype=int8", "int8"),
        ("m=1 n=8 k=8 --gpu voodoo", "unknown GPU 'voodoo'"),
    ],
)
def test_explain_complains_in_one_line(capsys, words, complaint):
    assert main(["explain", "matmul", *words.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


@pytest.mark.parametrize(
    "words",
    [
        "tilewright explain matmul m=16 n=4096 k=4096",
        "tilewright info --variants",
        "generator.demo_target --workload generator/workloads/add.csv",
    ],
)
def test_a_command_ends_quietly_when_nobody_reads_it(words):
    unread, written = os.pipe()
    os.close(unread)
    child = subprocess.run([sys.executable, "-m", *words.split()], stdout=written, stderr=subprocess.PIPE)
    os.close(written)
    assert (child.returncode, child.stderr) == (128 + signal.SIGPIPE, b"")
