"""Times calls as a program would make them: in a graph, on random data that is not waiting in L2."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from tilewright.core.call import Call
from tilewright.dtypes import UINT8
from tilewright.measure.case import Case
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.arrays import creation
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.launch_plan import make_plan
from tilewright.runtime.library import Variant
from tilewright.runtime.measurements import Result

T = TypeVar("T")

# Between two uses of an array, this many times L2's size passes through it.
L2_LAPS = 3
# Starting a graph takes a few microseconds, which a replay this long makes negligible.
REPLAY_SECONDS = 1e-3
SHORTEST_LAUNCH_SECONDS = 4e-6
# As the driver and the frameworks align their allocations.
COPY_ALIGNMENT = 512


class Effort(NamedTuple):
    rounds: int = 9
    most_calls: int = 512  # in one graph


class Stream:
    """A stream with a stopwatch. The device's context must be current."""

    def __init__(self) -> None:
        self._stream = driver.query("cuStreamCreate", "CUstream", lib.CU_STREAM_NON_BLOCKING)
        self._start, self._stop = (driver.query("cuEventCreate", "CUevent", 0) for _ in range(2))
        self.handle = int(ffi.cast("uintptr_t", self._stream))

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        graph = ffi.new("CUgraph*")
        driver.call("cuStreamBeginCapture_v2", self._stream, lib.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            enqueue()
        finally:
            ended = driver.attempt("cuStreamEndCapture", self._stream, graph)
        driver.check(ended, "cuStreamEndCapture")
        try:
            executable = driver.query("cuGraphInstantiateWithFlags", "CUgraphExec", graph[0], 0)
        finally:
            driver.attempt("cuGraphDestroy", graph[0])
        return Graph(executable, self._stream)

    def wait(self) -> None:
        driver.call("cuStreamSynchronize", self._stream)

    def microseconds(self, replay: Callable[[], None]) -> float:
        """Of a second replay. The host queues it while the first runs, and so is not timed."""
        replay()
        driver.call("cuEventRecord", self._start, self._stream)
        replay()
        driver.call("cuEventRecord", self._stop, self._stream)
        self.wait()
        return 1e3 * float(driver.query("cuEventElapsedTime", "float", self._start, self._stop))


class Replayable(Protocol):
    def replay(self) -> None: ...

    def close(self) -> None: ...


class Graph:
    def __init__(self, executable: Any, stream: Any) -> None:
        self._executable, self._stream = executable, stream

    def replay(self) -> None:
        driver.call("cuGraphLaunch", self._executable, self._stream)

    def close(self) -> None:
        driver.attempt("cuGraphExecDestroy", self._executable)


class Arrays(NamedTuple):
    operands: tuple[Tensor | None, ...]
    out: Tensor


class Rotation:
    """The arrays for each call of a graph: a case's own, then copies enough to push them out of L2."""

    def __init__(self, call: Call, device: Device, effort: Effort) -> None:
        # Zeros and small integers draw less power, and so run at a higher clock than real data.
        self.case = case = Case(call, device, "normal", for_timing=True)
        gpu, problems = device.gpu, call.lower().problems
        flops, nbytes = sum(one.flops for one in problems), sum(one.nbytes for one in problems)
        count = min(math.ceil(L2_LAPS * gpu.l2_bytes / nbytes), effort.most_calls)
        seconds = max(flops / gpu.tensor_flops, nbytes / gpu.dram_bandwidth, SHORTEST_LAUNCH_SECONDS)
        laps = min(math.ceil(REPLAY_SECONDS / seconds / count), effort.most_calls // count)

        columns = [_copies(array, count, device) for array in (*case.operands, case.out.tensor)]
        self.distinct = [Arrays(tuple(operands), out) for *operands, out in zip(*columns, strict=True)]
        self.calls = self.distinct * laps
        self._workspaces: list[Tensor] = []

    def capture(self, stream: Stream, variant: Variant | None = None) -> Graph:
        """Through the launch path that users get. Without a variant, the loader chooses."""
        call, device = self.case.call._replace(config=variant), self.case.device
        options = (*call.options.values(), variant)
        # Left to the call, it would be an allocation in the graph, where a framework's allocator has none.
        workspace = None
        if nbytes := make_plan(call, device.gpu).workspace_bytes:
            workspace = creation.empty(nbytes, UINT8, device.ordinal)
            self._workspaces.append(workspace)

        def enqueue(calls: Sequence[Arrays] = self.calls) -> None:
            for operands, out in calls:
                call.op.run(operands, options, out, stream.handle, workspace)

        enqueue(self.calls[:1])  # plans and loads outside the capture
        stream.wait()
        return stream.capture(enqueue)

    def rehearse(self, stream: Stream, graph: Replayable) -> None:
        """Leaves the case ready to judge: the very graph that is timed, whose launches overlap, has run."""
        self.case.out.poison()
        graph.replay()
        stream.wait()


def _copies(array: Tensor | None, count: int, device: Device) -> list[Any]:
    """The array, then others with its layout, values and alignment."""
    if array is None or count == 1:
        return [array] * count
    begin, end = array._layout.span
    lead = (array._address + begin) % COPY_ALIGNMENT
    pitch = math.ceil((lead + end - begin) / COPY_ALIGNMENT) * COPY_ALIGNMENT
    pool = creation.empty((count - 1) * pitch, UINT8, device.ordinal)
    starts = range(pool._address + lead, pool._address + pool.shape[0], pitch)
    for start in starts:
        driver.call("cuMemcpyDtoD_v2", start, array._address + begin, end - begin)
    creation.ready(pool)
    return [
        array,
        *(Tensor._over(start - begin, array._layout, device.ordinal, pool._owner) for start in starts),
    ]


def interleave(rivals: Sequence[T], rounds: int) -> Iterator[T]:
    """Each round starts one later. A GPU slows as it warms, which would favour whoever went first."""
    for start in range(rounds):
        for index in range(len(rivals)):
            yield rivals[(start + index) % len(rivals)]


def summarise(microseconds: Sequence[float]) -> Result:
    first, median, third = statistics.quantiles(microseconds, n=4, method="inclusive")
    return Result(round(median, 3), round(third - first, 3))
