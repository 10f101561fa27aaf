"""From a call's arrays to its bound plan. A repeat call is one call into C."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from tilewright.core.call import Call, OpSpec
from tilewright.runtime import placement
from tilewright.runtime._repeat import repeat, signature_of
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.foreign import READERS
from tilewright.runtime.arrays.frameworks import TORCH, framework_of
from tilewright.runtime.binder import BoundPlan, pack_address
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.cuda.streams import handle_of
from tilewright.runtime.launch_plan import LaunchPlan, library_for, make_plan

CACHED_SIGNATURES = 4096
Values = tuple[Any, ...]


class Dispatcher:
    """Remembers a bound plan for each signature: the arrays' kinds, layouts and device, and the options."""

    def __init__(self, op: OpSpec) -> None:
        self._op = op
        self._bound: dict[object, BoundPlan] = {}
        self._lock = threading.Lock()

    def run(self, operands: Values, options: Values, out: Any, stream: Any, workspace: Any = None) -> Any:
        chosen = None if stream is None else handle_of(stream)
        result = repeat(READERS, self._bound, operands, options, out, workspace, chosen)
        if result is NotImplemented:
            return self._run_in_python(operands, options, out, chosen, workspace)
        return result

    def _plan(self, call: Call, device: Device) -> LaunchPlan:
        return make_plan(call, device.gpu)

    def _run_in_python(self, operands: Values, options: Values, out: Any, stream: Any, workspace: Any) -> Any:
        """A first call, or any call with arrays that reader.c cannot read."""
        arrays = operands if out is None else (*operands, out)
        torch_signature, addresses = foreign.read_torch_call(arrays)
        if torch_signature and (bound := self._find((torch_signature, options))):
            current = TORCH.current_stream(bound.device.ordinal)
            return bound.run(arrays, addresses, out, workspace, stream, current)

        op, named = self._op, self._op.arrays(operands, out)
        ordinal = placement.common_device(op, named)
        if ordinal is None:
            from tilewright.runtime import host

            return host.run(
                op, named, options, lambda on_gpu: self.run(on_gpu, options, None, stream, workspace)
            )

        current = framework_of(arrays).current_stream(ordinal)
        views = placement.borrow_all(named, ordinal, current if stream is None else stream)
        records = (None if view is None else view._signature for view in views.values())
        # The key of the quickest reader that can read them, so that the next call ends its search there.
        key = (signature_of(READERS, arrays) or torch_signature or (*map(type, arrays), *records), options)
        if not (bound := self._find(key)):
            call, device = placement.call_on(op, views, options), get_device(ordinal)
            variants = library_for(call).variants_on(device)
            bound = BoundPlan(self._plan(call, device), variants, device, arrays, views.values())
            self._remember(key, bound)
        addresses = b"".join(pack_address(0 if view is None else view._address) for view in views.values())
        return bound.run(views, addresses, out, workspace, stream, current)

    def _find(self, key: object) -> BoundPlan | None:
        try:
            return self._bound.get(key)
        except TypeError:  # an option cannot be hashed, so the call is planned each time
            return None

    def _remember(self, key: object, bound: BoundPlan) -> None:
        """The oldest goes first: keeping track of use would slow every repeat call."""
        with self._lock, contextlib.suppress(TypeError):
            self._bound[key] = bound
            if len(self._bound) > CACHED_SIGNATURES:
                del self._bound[next(iter(self._bound))]
