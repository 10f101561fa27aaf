"""Quantised weights: what the decode loops cost, and how the cost model compares them with 16 bits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.host.cliffs import seconds_of
from benchmarks.host.figure import Figure
from benchmarks.host.stalls import code_of
from generator import WORKLOADS
from generator.compile import sass
from tilewright.gemm.quantized.decode import QuantizedMmaSync
from tilewright.hardware import GPUS, arch_named
from tilewright.measure import workload
from tilewright.runtime import library

# A thread decodes this many weights in one turn of a loop, and has this many MMAs for 16 rows of x.
WEIGHTS, MMAS = 128, 32
MOST = {"int4, groups of 128": 2.5, "int4, shorter groups": 2.5, "MXFP4": 3, "NVFP4": 3, "fp8": 3}


def _kind(opcodes: Counter[str]) -> str:
    """By what its decoder does to each pair of weights, or to each scale."""
    if opcodes["HADD2"] >= WEIGHTS // 2:
        return "int4, shorter groups" if opcodes["HMUL2"] else "int4, groups of 128"
    if opcodes["PRMT"] >= WEIGHTS // 2:
        return "fp8"
    return "NVFP4" if opcodes["F2FP"] else "MXFP4"


def loops() -> Iterator[Figure]:
    """Instructions for each quantised weight with up to 16 rows on sm_90a, every branch included (counted)"""
    for variant in library.shipped().variants(arch_named("sm_90a")).values():
        kernel: Any = variant.kernel
        if kernel.op != "matmul" or not isinstance(getattr(kernel, "mainloop", None), QuantizedMmaSync):
            continue
        found = {}
        for loop in sass.mma_loops(code_of(kernel)):
            opcodes = Counter(one.opcode.partition(".")[0] for one in loop)
            if opcodes["HMMA"] == MMAS:
                found[_kind(opcodes)] = len(loop) / WEIGHTS
        for kind, most in MOST.items():
            yield Figure(
                f"{kind}, {kernel.dtype}", f"{found[kind]:.2f}", f"at most {most}", found[kind] <= most
            )


def speeds() -> Iterator[Figure]:
    """The 4-bit rows of the default workload: speed over our 16-bit kernel's (modelled)"""
    entries: Any = workload.read([WORKLOADS / "quantized.csv"])
    for gpu in ("h100", "b200", "a100", "rtx5090"):
        for phase, goal in (("decode", 3.87), ("prefill", 0.9)):
            rows: Any = [one.row for one in entries if phase in one.name and one.row.weights != "fp8"]
            ratios = [
                seconds_of(replace(row, weights=None), GPUS[gpu]) / seconds_of(row, GPUS[gpu]) for row in rows
            ]
            yield Figure(
                f"{gpu}, {phase}", f"{min(ratios):.2f} to {max(ratios):.2f}", f"the goal on a GPU is {goal}"
            )
