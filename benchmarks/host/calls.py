"""A repeat call beside Triton's launch. Each caller lives in its own environment, and they take turns."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.host.figure import Figure, against_a_tenth
from emulator.environments import TORCH_PYTHON, TRITON_PYTHON, triton_environment
from generator import ROOT

ROUNDS = 200
TRITON = "Triton's launch, with its three descriptors"
TENTH, WHOLE = "a tenth", "whole"
# By subject: the interpreter, the function of caller.py, and the share of Triton's time that is its target.
CALLERS = {
    TRITON: (TRITON_PYTHON, "triton", None),
    "tw.linear(out=) on tw.Tensors": (sys.executable, "tensors", TENTH),
    "tw.linear(out=) on torch tensors": (TORCH_PYTHON, "torch_tensors", TENTH),
    "plan(out=) on tw.Tensors": (sys.executable, "plan", TENTH),
    "tw.linear(out=) on a subclass of torch's tensors": (TORCH_PYTHON, "torch_subclass", None),
    "tw.linear(out=) on torch tensors without the C API": (TORCH_PYTHON, "old_torch_tensors", None),
    "tw.linear() allocating a tw.Tensor": (sys.executable, "allocating", None),
    "tilewright.torch.linear(), allocating": (TORCH_PYTHON, "torch_function", None),
    "the same through torch's dispatcher": (TORCH_PYTHON, "torch_op", None),
    "a new m in a seen range: tw.linear(out=) on tw.Tensors": (sys.executable, "new_rows", WHOLE),
    "a new m: the same on torch tensors": (TORCH_PYTHON, "new_torch_rows", WHOLE),
    "a new m: tw.linear() allocating a tw.Tensor": (sys.executable, "new_rows_allocating", WHOLE),
    "a new m: tilewright.torch.linear(), allocating": (TORCH_PYTHON, "new_torch_rows_allocating", WHOLE),
}


def figures() -> Iterator[Figure]:
    """A repeat call of a 4096^3 float16 matmul, or one with a new m, launched only (timed on this CPU)"""
    with contextlib.ExitStack() as running:
        callers = {
            subject: running.enter_context(_start(str(python), name))
            for subject, (python, name, _) in CALLERS.items()
        }
        rounds = [{subject: _batch(caller) for subject, caller in callers.items()} for _ in range(ROUNDS)]
    best = {subject: min(times[subject] for times in rounds) for subject in CALLERS}
    for subject, (_, _, target) in CALLERS.items():
        ours, tritons = best[subject], best[TRITON]
        if target == TENTH:
            yield against_a_tenth(subject, ours, tritons, "us")
        elif target == WHOLE:
            yield Figure(subject, f"{ours:.3g} us, {ours / tritons:.2f}x", "Triton's time", ours <= tritons)
        else:
            yield Figure(subject, f"{ours:.3g} us")


def _start(python: str, name: str) -> subprocess.Popen[bytes]:
    command = [python, "-m", "benchmarks.host.caller", name]
    env = triton_environment(execute=0)
    caller = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, cwd=ROOT)
    assert caller.stdout and caller.stdout.readline(), f"{name} made no call"
    return caller


def _batch(caller: subprocess.Popen[bytes]) -> float:
    assert caller.stdin and caller.stdout
    caller.stdin.write(b"\n")
    return float(caller.stdout.readline())
