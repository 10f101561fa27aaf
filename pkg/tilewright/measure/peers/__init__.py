"""Per op: other libraries' ways to compute a workload row. A module named after the op defines PEERS.

Each module imports torch, and is imported only where torch has a GPU.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# (row, the op's operands, out), as torch tensors. It does here whatever should not be timed, and gives the
# call that writes `out`. Either step may raise anything to decline the row.
Peer = Callable[..., Callable[[], Any]]


class Allocated(NamedTuple):
    """What the call of a peer that has no `out=` returns. Copying it to `out` is not timed."""

    result: Any


def of(op: str) -> Mapping[str, Peer]:
    if op not in (module.name for module in pkgutil.iter_modules(__path__)):
        return {}
    peers: Mapping[str, Peer] = importlib.import_module(f"{__name__}.{op}").PEERS
    return peers
