"""Peers and a clock for the benchmark's worker, which imports them."""

import os
import signal

from tilewright.measure.bench.results import OURS


def _honest(rotation, stream):
    graph = rotation.capture(stream)
    graph.rows = rotation.case.out.layout.shape[1]
    return graph


def _idle(rotation, stream):
    return stream.capture(lambda: None)


def _absent(rotation, stream):
    raise ImportError("not installed")


def _fatal(rotation, stream):
    os.kill(os.getpid(), signal.SIGKILL)


def rivals_for(entry):
    if entry.name == "fatal":
        return {"fatal": _fatal}
    return {"slow": _honest, "fast": _honest, "idle": _idle, "absent": _absent}


def clock(stream, graph, name):
    if name == "fast":
        return {64: 20.0, 32: 8.0}[graph.rows]
    return {OURS: 10.0, "slow": 90.0}[name]
