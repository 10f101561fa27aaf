"""An activation as a torch program applies it: one more kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import functional

ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
