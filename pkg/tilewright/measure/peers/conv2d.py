"""cuDNN through torch, with the algorithm that its own search finds fastest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.measure.peers import Allocated
from tilewright.measure.peers._activations import ACTIVATIONS
from tilewright.ops.conv2d.samples import ConvRow


def cudnn(row: ConvRow, x: Any, weight: Any, bias: Any, out: Any) -> Callable[[], Allocated]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # our float32 is float32
    options: dict[str, Any] = {**row.options, **({"padding": "same"} if row.same_padding else {})}
    activate = ACTIVATIONS[row.activation]
    return lambda: Allocated(activate(torch.nn.functional.conv2d(x, weight, bias, **options)))


PEERS = {"cuDNN": cudnn}
