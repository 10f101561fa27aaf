"""From a call's arrays to its bound plan. A repeat call is one call into C."""

from __future__ import annotations

from collections.abc import Sequence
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
from tilewright.runtime.launch_plan import LaunchPlan, library_for, plan_for_range
from tilewright.runtime.plan_cache import PlanCache, Signature, is_constant

Values = tuple[Any, ...]


class Dispatcher:
    """Remembers a bound plan for each signature: the arrays' kinds, layouts and device, and the options."""

    def __init__(self, op: OpSpec) -> None:
        self._op = op
        self._cache = PlanCache()
        self._bound, self._find_in_range = self._cache.exact, self._cache.find_in_range

    def run(self, operands: Values, options: Values, out: Any, stream: Any, workspace: Any = None) -> Any:
        chosen = None if stream is None else handle_of(stream)
        result = repeat(READERS, self._bound, self._find_in_range, operands, options, out, workspace, chosen)
        if result is not NotImplemented:
            return result
        if self._op.quantizable and (unpacked := self._op.unpacked(operands, options)):
            return self.run(*unpacked, out, stream, workspace)
        return self._run_in_python(operands, options, out, chosen, workspace)

    def _plan(self, call: Call, device: Device, axes: Sequence[int]) -> LaunchPlan:
        return plan_for_range(call, device.gpu, axes)

    def _may_remember(self, options: Values) -> bool:
        return is_constant(options)

    def _run_in_python(self, operands: Values, options: Values, out: Any, stream: Any, workspace: Any) -> Any:
        """A first call, or any call with arrays that reader.c cannot read."""
        arrays = operands if out is None else (*operands, out)
        attributes, addresses = foreign.read_torch_call(arrays)
        torch_key = attributes and (attributes, signature_of(READERS, (), options))
        if torch_key and (bound := self._cache.find(torch_key)):
            current = TORCH.current_stream(bound.device.ordinal)
            placement.announce_writes(self._op, operands, out)
            return bound.run(arrays, addresses, out, workspace, stream, current)

        op, named = self._op, self._op.arrays(operands, out)
        ordinal = placement.common_device(op, named, options)
        if ordinal is None:
            from tilewright.runtime import host

            return host.run(
                op, named, options, lambda on_gpu: self.run(on_gpu, options, None, stream, workspace)
            )

        current = framework_of(arrays).current_stream(ordinal)
        views = placement.borrow_all(named, ordinal, current if stream is None else stream)
        # The key of the quickest reader that can read them, so that the next call ends its search there.
        key: object
        signature: Signature | None
        key = signature = signature_of(READERS, arrays, options)
        if not signature and (viewed := signature_of(READERS, tuple(views.values()), options)):
            signature = (*map(type, arrays), viewed[0]), viewed[1], options
            key = torch_key or signature
        bound = signature and (self._cache.find(key) or self._cache.find_in_range(key, signature))
        if not bound:
            call, device = placement.call_on(op, views, options), get_device(ordinal)
            variants = library_for(call).variants_on(device)
            signature = signature if self._may_remember(options) else None
            axes = memoryview(signature[1]).cast("q").tolist() if signature else []
            bound = BoundPlan(self._plan(call, device, axes), variants, device, arrays, views.values())
            if signature:
                self._cache.add(key, signature, bound)
        addresses = b"".join(pack_address(0 if view is None else view._address) for view in views.values())
        placement.announce_writes(op, operands, out)
        return bound.run(views, addresses, out, workspace, stream, current)
