"""Times calls as a program would make them: in a graph, on random data that is not waiting in L2."""

from __future__ import annotations

import copy
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.quantized import PackedWeight
from tilewright.dtypes import UINT8
from tilewright.hardware import Gpu
from tilewright.measure.case import Case, Guarded
from tilewright.ops.quantized_weight import dequantize
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.arrays import creation
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.binder import BoundPlan, pack_address
from tilewright.runtime.cuda import driver, streams
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.launch_plan import library_for, make_plan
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


CHECK_ONLY = Effort(rounds=0, most_calls=1)


def is_emulated(gpu: Gpu) -> bool:
    """An emulator's events time the host that it runs on, so its times are neither shown nor kept."""
    return "(emulated)" in gpu.product


def why_untimed(gpu: Gpu) -> str:
    return f"{gpu.product} is no GPU, so rows are only checked: an emulator's times are not speeds"


def read_events(stream: Stream, graph: Replayable, who: object) -> float:
    return stream.microseconds(graph.replay)


def clock_for(gpu: Gpu) -> Clock | None:
    return None if is_emulated(gpu) else read_events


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


# Gives the microseconds of one replay of a graph. The last argument says whose graph it is.
Clock = Callable[[Stream, Replayable, Any], float]


class Graph:
    def __init__(self, executable: Any, stream: Any) -> None:
        self._executable, self._stream = executable, stream

    def replay(self) -> None:
        driver.call("cuGraphLaunch", self._executable, self._stream)

    def close(self) -> None:
        driver.attempt("cuGraphExecDestroy", self._executable)


class Arrays(NamedTuple):
    operands: tuple[Tensor | PackedWeight | None, ...]
    out: Tensor


class Rotation:
    """The arrays for each call of a graph: a case's own, then copies enough to push them out of L2."""

    def __init__(self, call: Call, device: Device, effort: Effort) -> None:
        # Zeros and small integers draw less power, and so run at a higher clock than real data.
        self.case = case = Case(call, device, "normal", for_timing=True)
        self.call, gpu, lowering = call, device.gpu, call.lower()
        problems = lowering.problems
        flops, nbytes = sum(one.flops for one in problems), sum(one.nbytes for one in problems)
        count = min(math.ceil(L2_LAPS * gpu.l2_bytes / nbytes), effort.most_calls)
        seconds = max(flops / gpu.tensor_flops, nbytes / gpu.dram_bandwidth, SHORTEST_LAUNCH_SECONDS)
        laps = min(math.ceil(REPLAY_SECONDS / seconds / count), effort.most_calls // count)

        # What an op changes in place can be judged only after one call, so the laps leave the case's out.
        once = bool(call.op.mutates) and laps > 1
        count, laps = count + once, laps - once
        self.order = [*range(once), *list(range(once, count)) * laps]

        columns = {name: _copies(array, count, device) for name, array in case.own_operands.items()}
        outs = _copies(case.out.tensor, count, device) if lowering.results else [case.out.tensor] * count
        self.distinct = [
            Arrays(case.with_views({name: column[index] for name, column in columns.items()}), out)
            for index, out in enumerate(outs)
        ]
        # Left to the call, these would be allocations in the graph, where a framework's allocator has none.
        self._further = [Guarded(layout, device, for_timing=True) for layout in lowering.results[1:]]
        self._workspaces: list[Tensor] = []
        if lowering.results:
            case._returned = case.out.tensor, *(one.tensor for one in self._further)

    @property
    def calls(self) -> list[Arrays]:
        return [self.distinct[index] for index in self.order]

    def dequantized(self) -> Rotation:
        """The same calls with the values of their quantised weights, in the activations' type."""
        call, twin = self.call, copy.copy(self)
        dtype = next(layout.dtype for layout in call.operands if layout)

        def values(operand: Any) -> Any:
            return dequantize(operand, dtype) if isinstance(operand, PackedWeight) else operand

        twin.distinct = [Arrays(tuple(map(values, operands)), out) for operands, out in self.distinct]
        streams.synchronize(self.case.device)
        layouts = (
            Layout.dense(dtype, call.packings[name].shape) if name in call.packings else layout
            for name, layout in zip(call.op.operands, call.operands, strict=True)
        )
        strict = {"precision": "strict"} if "precision" in call.options else {}
        twin.call = call._replace(operands=tuple(layouts), options=call.options | strict, packings={})
        return twin

    def capture(self, stream: Stream, variant: Variant | None = None, pdl: bool = True) -> Graph:
        """Through the launcher that users get. Without a variant, the loader chooses."""
        call, device = self.call._replace(config=variant), self.case.device
        plan = make_plan(call, device.gpu)
        if not pdl:
            plan = plan._replace(launches=[launch._replace(pdl=False) for launch in plan.launches])
        workspace = None
        if plan.workspace_bytes:
            workspace = creation.empty(plan.workspace_bytes, UINT8, device.ordinal)
            self._workspaces.append(workspace)

        returned = self.case._returned
        given = [(*operands, out, *returned[1:]) if returned else operands for operands, out in self.calls]
        calls = [tuple(one._data if isinstance(one, PackedWeight) else one for one in row) for row in given]
        bound = BoundPlan(plan, library_for(call).variants_on(device), device, calls[0], calls[0])

        def enqueue() -> None:
            for arrays in calls:
                addresses = b"".join(pack_address(0 if one is None else one._address) for one in arrays)
                bound.run(arrays, addresses, None, workspace, stream.handle, stream.handle)

        return stream.capture(enqueue)

    def rehearse(self, stream: Stream, graph: Replayable) -> None:
        """Leaves the case ready to judge: the very graph that is timed, whose launches overlap, has run."""
        self.case.reset()
        for result in self._further:
            result.poison()
        graph.replay()
        stream.wait()


def _copies(array: Tensor, count: int, device: Device) -> list[Tensor]:
    """The array, then others with its layout, values and alignment."""
    if count == 1:
        return [array]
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
