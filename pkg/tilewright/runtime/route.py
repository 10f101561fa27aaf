"""A recipe, and what the kinds of a call's arrays add to it: who allocates, and who is kept alive."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any

from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.errors import ShapeError
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.frameworks import OWN, Framework
from tilewright.runtime.arrays.placement import Arrays, Views
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.streams import LEGACY
from tilewright.runtime.recipe import Recipe

_launch, _launch_address = lib.tw_run, ffi.addressof(lib, "tw_run")
_pack_address = struct.Struct("Q").pack

_NEVER = (1 << 64) - 1


def packed_addresses(views: Views) -> bytes:
    return b"".join(_pack_address(0 if view is None else view._address) for view in views)


class Route:
    __slots__ = (
        "_empty",
        "_framework",
        "_has_further_results",
        "_lends_from",
        "_needs_workspace",
        "_program",
        "_recipe",
        "shortcut",
    )

    def __init__(self, recipe: Recipe, framework: Framework, arrays: Arrays, views: Views) -> None:
        self._recipe, self._framework = recipe, framework
        self._empty = framework.empty if recipe.result.is_dense else framework.empty_permuted
        self._program, self._needs_workspace = recipe.program.data, recipe.workspace_bytes > 0
        self._has_further_results = bool(recipe.further_results)
        self._lends_from = _lowest_unknown_stream(framework, zip(arrays, views, strict=True))
        # Given `out`, on a stream under this handle, `run` would only launch. repeat.c does that itself.
        below = 0 if self._needs_workspace or self._has_further_results else self._lends_from
        self.shortcut = bytes(ffi.buffer(ffi.new("tw_shortcut*", (_launch_address, self._program, below))))

    @property
    def ordinal(self) -> int:
        return self._recipe.device.ordinal

    def run(self, arrays: Arrays, addresses: bytes, out: Any, scratch: Any, stream: int, current: int) -> Any:
        """`scratch` is the caller's workspace, if any, and `current` is the framework's current stream."""
        if out is None:
            recipe = self._recipe
            out, address = self._empty(recipe.result, recipe.device, self._chosen(stream, current))
            addresses += _pack_address(address)
        if self._has_further_results:
            out, addresses = self._with_further_results(out, addresses, self._chosen(stream, current))
        if self._needs_workspace:
            self._launch_with_workspace(addresses, scratch, stream, current)
        elif status := _launch(self._program, addresses, stream, False):
            self.recover(status, addresses, stream)
        if stream >= self._lends_from:
            streams.lend(self._recipe.device, (arrays, out), stream)
        return out

    def recover(self, status: int, addresses: bytes, stream: int) -> None:
        self._recipe.recover(status, addresses, stream)

    def _chosen(self, stream: int, current: int) -> int | None:
        """None tells a framework to allocate for its current stream, which is quickest."""
        return None if stream == current and self._framework is not OWN else stream

    def _with_further_results(self, out: Any, addresses: bytes, stream: int | None) -> tuple[Any, bytes]:
        results = [out]
        for layout in self._recipe.further_results:
            array, address = self._framework.empty(layout, self._recipe.device, stream)
            results.append(array)
            addresses += _pack_address(address)
        return tuple(results), addresses

    def _launch_with_workspace(self, addresses: bytes, scratch: Any, stream: int, current: int) -> None:
        recipe, framework = self._recipe, self._framework
        if scratch is None:
            chosen = self._chosen(stream, current)
            with framework.workspace(recipe.workspace_bytes, recipe.device, chosen) as address:
                recipe.launch(addresses + _pack_address(address), stream)
            return
        view = _borrow_workspace(scratch, recipe, stream)
        recipe.launch(addresses + _pack_address(view._address), stream)
        if stream >= _lowest_unknown_stream(framework, [(scratch, view)]):
            streams.lend(recipe.device, view, stream)


def _lowest_unknown_stream(framework: Framework, arrays: Iterable[tuple[Any, Tensor | None]]) -> int:
    """From which handle on an allocator could reuse an array that a queued launch still needs.

    A framework orders its own arrays, by its own rules. Ours are freed on the legacy stream, and of a
    stranger's nothing is known.
    """
    others = [view for array, view in arrays if view is not None and not framework.owns(array)]
    return min((LEGACY + 1 if view._is_ours else 0 for view in others), default=_NEVER)


def _borrow_workspace(workspace: Any, recipe: Recipe, stream: int) -> Tensor:
    ordinal = recipe.device.ordinal
    if foreign.locate("workspace", workspace) != ordinal:
        raise ShapeError(f"workspace must be on device {ordinal}, where the plan runs")
    view = foreign.borrow("workspace", workspace, ordinal, stream)
    layout = view._layout
    usable = layout.is_dense and layout.alignment == WIDEST_ALIGNMENT and not view._read_only
    if not usable or layout.span[1] < recipe.workspace_bytes:
        raise ShapeError(
            f"workspace is {layout}; it must be {recipe.workspace_bytes} or more contiguous, writable bytes, "
            f"aligned to {WIDEST_ALIGNMENT}"
        )
    return view
