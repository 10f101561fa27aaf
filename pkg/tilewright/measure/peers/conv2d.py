"""cuDNN through torch, with the algorithm that its own search finds fastest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.measure.peers import Allocated
from tilewright.ops.conv2d.samples import ConvRow


def cudnn(row: ConvRow, x: Any, weight: Any, bias: None, out: Any) -> Callable[[], Allocated]:
    torch.backends.cudnn.benchmark = True
    return lambda: Allocated(torch.nn.functional.conv2d(x, weight, **row.options))


PEERS = {"cuDNN": cudnn}
