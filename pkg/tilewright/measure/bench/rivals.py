"""Runs the peers on our arrays and our stream, in graphs of torch's making."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from tilewright.core.layout import Layout
from tilewright.dtypes import UINT8
from tilewright.measure import peers
from tilewright.measure.timing import Replayable, Rotation, Stream
from tilewright.measure.workload import Entry
from tilewright.runtime.arrays.tensor import Tensor

# Captures every call of the rotation, or raises to decline.
Rival = Callable[[Rotation, Stream], Replayable]


def through_torch(entry: Entry) -> Mapping[str, Rival]:
    if importlib.util.find_spec("torch") is None:
        return {"torch": functools.partial(_decline, "it is not installed")}
    import torch

    if not torch.cuda.is_available():
        return {"torch": functools.partial(_decline, "it cannot use this GPU")}
    return {name: functools.partial(TorchGraph, peer, entry) for name, peer in peers.of(entry.op).items()}


def _decline(reason: str, rotation: Rotation, stream: Stream) -> Replayable:
    raise RuntimeError(reason)


def typed(raw: Any, layout: Layout) -> Any:
    """From a torch tensor of bytes. Not every torch can exchange fp8 itself."""
    import torch

    return raw.view(getattr(torch, layout.dtype.name)).as_strided(layout.shape, layout.strides)


def as_torch(tensor: Tensor | None) -> Any:
    import torch

    if tensor is None:
        return None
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
        self._out = as_torch(rotation.distinct[0].out)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side):
            self._unchecked = self._calls[0]()
            for index in range(1, len(rotation.calls)):
                self._calls[index % len(self._calls)]()

    def replay(self) -> None:
        with self._on_side():
            self._graph.replay()
            # The first replay is judged, and the others are timed.
            if isinstance(self._unchecked, peers.Allocated):
                self._out.copy_(self._unchecked.result)
                self._unchecked = None

    def close(self) -> None:
        self._graph.reset()
