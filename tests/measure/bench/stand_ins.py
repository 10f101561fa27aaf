"""Peers and a clock for the benchmark's worker, which imports them."""

import os
import signal
import time

from tilewright.measure.bench.results import OURS, OURS_IN_16_BITS, OURS_WITHOUT_PDL
from tilewright.measure.bench.rivals import BrokenCapture
from tilewright.runtime.arrays.tensor import Tensor


def honest(rotation, stream):
    graph = rotation.capture(stream)
    graph.rows = rotation.case.out.layout.shape[1]
    return graph


def idle(rotation, stream):
    return stream.capture(lambda: None)


def absent(rotation, stream):
    raise ImportError("not installed")


def fatal(rotation, stream):
    os.kill(os.getpid(), signal.SIGKILL)


def hanging(rotation, stream):
    time.sleep(3600)


def uncapturable(rotation, stream):
    raise BrokenCapture("it synchronises")


def faulting(rotation, stream):
    case = rotation.case
    nowhere = Tensor._over(case.out.tensor._address + (1 << 42), case.out.layout, case.device.ordinal, None)
    options = (*case.call.options.values(), None)
    return stream.capture(lambda: case.call.op.run(case.operands, options, nowhere, stream.handle))


def rivals_for(entry, device):
    """A row's name may list more of them."""
    more = {name: globals()[name] for name in entry.name.split() if name in globals()}
    return {**more, "slow": honest, "fast": honest, "idle": idle, "absent": absent}


def nobody(entry, device):
    return {}


def broken_framework(entry, device):
    raise OSError("libcudnn.so.9: cannot open shared object file")


def clock(stream, graph, name):
    if name == "fast":
        return 20.0 if graph.rows == 64 else 8.0
    return {OURS: 9.0, OURS_WITHOUT_PDL: 10.0, OURS_IN_16_BITS: 30.0, "slow": 90.0}[name]


def slower_clock(stream, graph, name):
    return 2 * clock(stream, graph, name)


def deadly_clock(stream, graph, name):
    fatal(None, stream)
