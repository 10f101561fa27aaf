"""torch's own elementwise kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def add(row: object, a: Any, b: Any, out: Any) -> Callable[[], Any]:
    return functools.partial(torch.add, a, b, out=out)


PEERS = {"torch.add": add}
