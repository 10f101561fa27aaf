"""Per op: other libraries' ways to compute a workload row. A module named after the op defines PEERS.

Those that take a row with quantised weights are its QUANTIZED_PEERS, and get a PackedWeight of torch's bytes.
Each module imports torch, and is imported only where torch has a GPU. Any other library is imported by the
peer that calls it, so that its absence declines only that peer.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

# (row, the op's operands, out), as torch tensors. It does here whatever should not be timed, and gives the
# call that writes `out`. Either step may raise anything to decline the row.
Peer = Callable[..., Callable[[], Any]]


# Those whose versions a report gives.
DISTRIBUTIONS = (
    *("torch", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "flashinfer-python", "deep-gemm"),
    *("nvidia-cublas", "nvidia-cublas-cu12", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
)


class Autotuned(NamedTuple):
    """A peer that is the fastest of several on each row. Each of them must write `out` itself."""

    configurations: Callable[[Any], Iterable[Peer]]  # for a row, the likeliest first


class Allocated(NamedTuple):
    """What the call of a peer that has no `out=` returns. Copying it to `out` is not timed."""

    result: Any  # a tuple if the op has several

    @property
    def results(self) -> tuple[Any, ...]:
        return self.result if isinstance(self.result, tuple) else (self.result,)


def decline_if(**unsupported: object) -> None:
    """Each keyword names something that the peer lacks, and says whether the row needs it."""
    if needed := [name for name, is_needed in unsupported.items() if is_needed]:
        raise NotImplementedError(f"it does not take a row with this {' or '.join(needed)}")


def of(op: str, quantized: bool = False) -> Mapping[str, Peer | Autotuned]:
    if op not in (module.name for module in pkgutil.iter_modules(__path__)):
        return {}
    module = importlib.import_module(f"{__name__}.{op}")
    peers: Mapping[str, Peer | Autotuned] = (
        getattr(module, "QUANTIZED_PEERS", {}) if quantized else module.PEERS
    )
    return peers
