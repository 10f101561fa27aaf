"""From a call's arrays to its launches. A repeat call is one call into C."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewright.runtime._repeat import repeat, signature_of
from tilewright.runtime.arrays import attributes, foreign, placement
from tilewright.runtime.arrays.foreign import READERS
from tilewright.runtime.arrays.frameworks import TORCH, framework_of
from tilewright.runtime.arrays.placement import Arrays, Views
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.cuda.streams import handle_of
from tilewright.runtime.recipe import Recipe
from tilewright.runtime.route import Route, packed_addresses

if TYPE_CHECKING:
    from tilewright.core.call import Call
    from tilewright.runtime.op import Op

CACHED_SIGNATURES = 4096
Options = tuple[Any, ...]


class Dispatcher:
    def __init__(self, op: Op, prepare: Callable[[Call, Device], Recipe]) -> None:
        self._op, self._prepare = op, prepare
        self._routes: dict[object, Route] = {}
        self._lock = threading.Lock()

    def run(self, operands: Arrays, options: Options, out: Any, stream: Any, workspace: Any = None) -> Any:
        chosen = None if stream is None else handle_of(stream)
        result = repeat(READERS, self._routes, operands, options, out, workspace, chosen)
        if result is None:
            result = self._repeat_by_attributes(operands, options, out, chosen, workspace)
        return self._run_by_views(operands, options, out, chosen, workspace) if result is None else result

    def _repeat_by_attributes(
        self, operands: Arrays, options: Options, out: Any, stream: int | None, workspace: Any
    ) -> Any:
        reading = attributes.read_call(operands if out is None else (*operands, out))
        if reading and _is_hashable(key := (reading.signature, options)) and (route := self._routes.get(key)):
            current = TORCH.current_stream(route.ordinal)
            handle = current if stream is None else stream
            return route.run(operands, reading.addresses, out, workspace, handle, current)
        return None

    def _run_by_views(
        self, operands: Arrays, options: Options, out: Any, stream: int | None, workspace: Any
    ) -> Any:
        """A first call, or any call with arrays that neither reader can read."""
        arrays = operands if out is None else (*operands, out)
        ordinal = placement.common_device(self._op, arrays)
        if ordinal is None:
            from tilewright.runtime.arrays import host

            return host.run(self._op, operands, options, out, self.run, stream, workspace)

        framework = framework_of(arrays)
        current = framework.current_stream(ordinal)
        handle = current if stream is None else stream
        views = placement.borrow_all(self._op, arrays, ordinal, handle)

        key = (_signature(arrays, views), options)
        route = self._routes.get(key) if _is_hashable(options) else None
        if route is None:
            recipe = self._prepare(placement.call_on(self._op, views, options), get_device(ordinal))
            route = Route(recipe, framework, arrays, views)
            if _is_hashable(options):
                self._remember(key, route)
        return route.run(views, packed_addresses(views), out, workspace, handle, current)

    def _remember(self, key: object, route: Route) -> None:
        """The oldest goes first: keeping track of use would slow every repeat call."""
        with self._lock:
            if len(self._routes) >= CACHED_SIGNATURES:
                del self._routes[next(iter(self._routes))]
            self._routes[key] = route


def _signature(arrays: Arrays, views: Views) -> object:
    """A reader's if it can give one, so that the next call finds its route at once."""
    for array in arrays:
        foreign.learn_to_read(array)
    if signature := signature_of(READERS, arrays):
        return signature
    if reading := attributes.read_call(arrays):
        return reading.signature
    return (*map(type, arrays), *(None if view is None else view._signature for view in views))


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
