"""Runs the peers on our arrays and our stream, in graphs of torch's making."""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilewright.core.layout import Layout
from tilewright.core.quantized import PackedWeight
from tilewright.dtypes import UINT8
from tilewright.measure import peers
from tilewright.measure.timing import Replayable, Rotation, Stream
from tilewright.measure.workload import Entry
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda.device import Device

# Captures every call of the rotation, or raises to decline.
Rival = Callable[[Rotation, Stream], Replayable]
# A peer with several configurations begins no further one after this long. Each may have to compile.
AUTOTUNING_SECONDS = 5.0


class BrokenCapture(Exception):
    """A peer failed within a capture, which leaves torch's allocator and streams in no state to go on."""


def through_torch(entry: Entry, device: Device) -> Mapping[str, Rival]:
    if importlib.util.find_spec("torch") is None:
        return {"torch": functools.partial(_decline, "it is not installed, and every peer runs through it")}
    import torch

    if not torch.cuda.is_available():
        return {"torch": functools.partial(_decline, f"version {torch.__version__} cannot use this GPU")}
    torch.cuda.set_device(device.ordinal)
    torch.cuda.empty_cache()  # of what the last row's peers held

    def rival(peer: peers.Peer | peers.Autotuned) -> Rival:
        if isinstance(peer, peers.Autotuned):
            return functools.partial(fastest_of, map(rival, peer.configurations(entry.row)))
        return functools.partial(TorchGraph, peer, entry)

    return {name: rival(peer) for name, peer in peers.of(entry.op, bool(entry.row.call().packings)).items()}


def fastest_of(candidates: Iterable[Rival], rotation: Rotation, stream: Stream) -> Replayable:
    """Autotunes by the benchmark's own method. A candidate may fail, as for want of shared memory."""
    deadline, timed = time.monotonic() + AUTOTUNING_SECONDS, []
    refusal: Exception = NotImplementedError("it has no configuration for this row")
    for candidate in candidates:
        try:
            graph = candidate(rotation, stream)
        except BrokenCapture:
            raise
        except Exception as error:
            refusal = error
            continue
        timed.append((min(stream.microseconds(graph.replay) for _ in range(2)), graph))
        if time.monotonic() > deadline:
            break
    if not timed:
        raise refusal
    best, *others = (graph for _, graph in sorted(timed, key=lambda pair: pair[0]))
    for graph in others:
        graph.close()
    return best


def _decline(reason: str, rotation: Rotation, stream: Stream) -> Replayable:
    raise RuntimeError(reason)


def typed(raw: Any, layout: Layout) -> Any:
    """From a torch tensor of bytes. Not every torch can exchange fp8 itself."""
    import torch

    return raw.view(getattr(torch, layout.dtype.name)).as_strided(layout.shape, layout.strides)


def as_torch(tensor: Tensor | PackedWeight | None) -> Any:
    import torch

    if tensor is None:
        return None
    if isinstance(tensor, PackedWeight):
        return PackedWeight(as_torch(tensor._data), tensor._dtype)
    raw = tensor._view(Layout.dense(UINT8, [tensor._layout.span[1]]))
    return typed(torch.from_dlpack(raw), tensor._layout)


class TorchGraph:
    def __init__(self, peer: peers.Peer, entry: Entry, rotation: Rotation, stream: Stream) -> None:
        import torch

        side = torch.cuda.ExternalStream(stream.handle)
        self._on_side = functools.partial(torch.cuda.stream, side)
        # The calls hold whatever the peer prepared, which the graph reads.
        self._calls = [
            peer(entry.row, *map(as_torch, (*operands, out))) for operands, out in rotation.distinct
        ]
        torch.cuda.synchronize()
        with self._on_side():
            self._calls[0]()  # compiles, and makes handles and workspace, outside the capture
        stream.wait()
        self._outs = [as_torch(one) for one in rotation.case._returned]
        self._graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also empty the allocator, and in older versions collect garbage, each time.
        try:
            with self._on_side():
                self._graph.capture_begin()
                self._unchecked = self._calls[0]()
                for index in rotation.order[1:]:
                    self._calls[index]()
                self._graph.capture_end()
        except Exception as error:
            raise BrokenCapture(f"it cannot be captured in a graph: {error}") from error

    def replay(self) -> None:
        with self._on_side():
            self._graph.replay()
            # The first replay is judged, and the others are timed.
            if isinstance(self._unchecked, peers.Allocated):
                for out, result in zip(self._outs, self._unchecked.results, strict=False):
                    out.copy_(result)
                self._unchecked = None

    def close(self) -> None:
        self._graph.reset()
