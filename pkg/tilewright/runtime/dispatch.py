"""From a call's arrays to its launches. A repeat call is one read, one look-up and one call into C."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewright.errors import ShapeError
from tilewright.runtime import foreign, streams
from tilewright.runtime._launcher import lib
from tilewright.runtime._reader import read_call
from tilewright.runtime.device import Device, get_device
from tilewright.runtime.foreign import READERS
from tilewright.runtime.frameworks import OWN, Framework, framework_of
from tilewright.runtime.layout import WIDEST_ALIGNMENT, Layout
from tilewright.runtime.recipe import Recipe
from tilewright.runtime.tensor import Tensor

if TYPE_CHECKING:
    from tilewright.runtime.op import Call, Op

Arrays = tuple[Any, ...]

CACHED_SIGNATURES = 4096
_pack_address = struct.Struct("Q").pack
_run = lib.tw_run


class _Route:
    """A recipe, and what the kinds of a call's arrays add to it."""

    def __init__(self, recipe: Recipe, framework: Framework, arrays: Arrays, views: Arrays) -> None:
        self.recipe, self.framework, self.program = recipe, framework, recipe.program.data
        strangers = [view for array, view in zip(arrays, views, strict=True) if not framework.owns(array)]
        strangers = [view for view in strangers if view is not None]
        # An allocator knows only its own streams: the legacy one for ours, none of them for a stranger's.
        self.lends_on_side_streams = bool(strangers)
        self.lends_always = not all(view._is_ours for view in strangers)


class Dispatcher:
    def __init__(self, op: Op, prepare: Callable[[Call, Device], Recipe]) -> None:
        self._op, self._prepare = op, prepare
        self._routes: dict[object, _Route] = {}
        self._lock = threading.Lock()

    def run(self, operands: Arrays, options: Arrays, out: Any, stream: Any, workspace: Any = None) -> Any:
        arrays: Arrays = operands if out is None else (*operands, out)
        signature, addresses, current_stream = read_call(READERS, arrays)
        handle = current_stream if stream is None else streams.handle_of(stream)
        try:
            route = self._routes[signature, options]
        except (KeyError, TypeError):
            ordinal = common_device(self._op, arrays)
            if ordinal is None:
                return self._run_from_host(operands, options, out, stream, workspace)
            framework = framework_of(arrays)
            if signature is None:
                current_stream = framework.current_stream(ordinal)
                handle = current_stream if stream is None else handle
            views = borrow_all(self._op, arrays, ordinal, handle)
            route = self._route(arrays, views, options, framework, signature)
            addresses = b"".join(_pack_address(view._address if view is not None else 0) for view in views)
            arrays = views

        recipe = route.recipe
        if out is None or recipe.workspace_bytes:
            # None tells a framework to allocate for its current stream, which is quickest.
            allocating_on = None if handle == current_stream and route.framework is not OWN else handle
            if out is None:
                out, address = route.framework.empty(recipe.result, recipe.device, allocating_on)
                addresses += _pack_address(address)
        if not recipe.workspace_bytes:
            if status := _run(route.program, addresses, handle, False):
                recipe.recover(status, addresses, handle)
        elif workspace is None:
            with route.framework.workspace(recipe.workspace_bytes, recipe.device, allocating_on) as address:
                _launch_with_workspace(recipe, addresses, address, handle)
        else:
            scratch = _borrow_workspace(workspace, recipe, handle)
            _launch_with_workspace(recipe, addresses, scratch._address, handle)
            if not route.framework.owns(workspace):
                streams.lend(recipe.device, scratch, handle)

        if route.lends_always or (handle > streams.LEGACY and route.lends_on_side_streams):
            streams.lend(recipe.device, (arrays, out), handle)
        return out

    def _route(
        self, arrays: Arrays, views: Arrays, options: Arrays, framework: Framework, signature: bytes | None
    ) -> _Route:
        """Arrays that reader.c cannot read are remembered by their views instead."""
        viewed = tuple(view._record[8:] if view is not None else None for view in views)
        key = (signature or (tuple(map(type, arrays)), viewed), options)
        try:
            return self._routes[key]
        except (KeyError, TypeError):
            pass

        count = len(self._op.operands)
        if len(views) > count and views[count]._read_only:
            raise ShapeError("out is read-only; leave it out, and the call returns a new array")
        layouts = [view._layout if view is not None else None for view in views]
        call = self._op.call(tuple(layouts[:count]), options, layouts[count] if len(views) > count else None)
        device = get_device(next(view.device for view in views if view is not None))
        route = _Route(self._prepare(call, device), framework, arrays, views)

        for array in arrays:
            if framework.owns(array):
                foreign.learn_to_read(array)
        with self._lock:
            if len(self._routes) >= CACHED_SIGNATURES:
                del self._routes[next(iter(self._routes))]
            if _is_hashable(options):
                self._routes[key] = route
        return route

    def _run_from_host(self, operands: Arrays, options: Arrays, out: Any, stream: Any, workspace: Any) -> Any:
        from tilewright.runtime import host

        call, arrays, destination = host.describe_call(self._op, operands, options, out)
        call.state()  # a bad argument is reported before anything is copied
        device = get_device(0)
        uploaded = tuple(None if array is None else host.upload(array, device) for array in arrays)
        result = self.run(uploaded, options, None, stream, workspace).numpy()
        if destination is None:
            return host.like(operands, result)
        destination[...] = result
        return out


def _names(op: Op) -> tuple[str, ...]:
    return (*op.operands, "out")


def common_device(op: Op, arrays: Arrays) -> int | None:
    """The GPU that holds all the arrays, or None if the host does."""
    places = {
        name: foreign.locate(name, array)
        for name, array in zip(_names(op), arrays, strict=False)
        if array is not None or not op.is_optional(name)
    }
    (first, place), *others = places.items()
    for name, other in others:
        if other != place:
            here, there = ("the host" if at is None else f"device {at}" for at in (place, other))
            raise ShapeError(f"{first} is on {here} and {name} is on {there}; move them to one place")
    return place


def borrow_all(op: Op, arrays: Arrays, device: int, stream: int) -> tuple[Tensor | None, ...]:
    named = zip(_names(op), arrays, strict=False)
    return tuple(
        None if array is None else foreign.borrow(name, array, device, stream) for name, array in named
    )


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _borrow_workspace(workspace: Any, recipe: Recipe, stream: int) -> Tensor:
    if foreign.locate("workspace", workspace) != recipe.device.ordinal:
        raise ShapeError(f"workspace must be on device {recipe.device.ordinal}, where the plan runs")
    view = foreign.borrow("workspace", workspace, recipe.device.ordinal, stream)
    layout = view._layout
    usable = layout.serves_as(Layout.dense(layout.dtype, layout.shape)) and not view._read_only
    if not usable or layout.span[1] < recipe.workspace_bytes:
        raise ShapeError(
            f"workspace is {layout}; it must be {recipe.workspace_bytes} or more contiguous, writable bytes, "
            f"aligned to {WIDEST_ALIGNMENT}"
        )
    return view


def _launch_with_workspace(recipe: Recipe, addresses: bytes, workspace: int, stream: int) -> None:
    addresses += _pack_address(workspace)
    if status := _run(recipe.program.data, addresses, stream, False):
        recipe.recover(status, addresses, stream)
