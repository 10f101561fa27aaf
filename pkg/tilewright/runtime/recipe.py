"""An old spelling of `make_plan`, which goes with its last caller."""

from __future__ import annotations

from tilewright.core.call import Call
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.launch_plan import library_for, make_plan


class Recipe:
    def __init__(self, call: Call, device: Device) -> None:
        plan, variants = make_plan(call, device.gpu), library_for(call).variants_on(device)
        self.call, self.workspace_bytes = call, plan.workspace_bytes
        self.launches = [(variants[name], variants[name]) for name in plan.kernels]
