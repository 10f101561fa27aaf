"""Keeps torch.compile out of our functions, at no cost to a call and without importing torch.

Dynamo would otherwise trace the dispatcher and the planner with fake tensors. `torch.compiler.disable` would
prevent that, but its wrapper needs torch, and takes a good part of the time of a whole repeat call.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from types import CodeType
from typing import Any, TypeVar

_Marked = TypeVar("_Marked")
_REASON = "torch.compile cannot trace Tilewright's plain functions; it can trace those of tilewright.torch"
_waiting: list[CodeType] = []


def eager(marked: _Marked) -> _Marked:
    """Makes a call of this function, or of any method of this class, one graph break that runs as it is."""
    members = vars(marked).values() if isinstance(marked, type) else [marked]
    for member in members:
        function: Any = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
            _waiting.append(function.__code__)
    if "torch._dynamo" in sys.modules:
        _skip_frames()
    return marked


def _skip_frames() -> None:
    """After a graph break, dynamo would compile the frame of the function that caused it, and its callees."""
    # Before torch 2.7 a frame's callees cannot be skipped along with it.
    with contextlib.suppress(AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        while _waiting:
            frames.set_code_exec_strategy(_waiting.pop(), skip_all)


class _DynamoWatcher:
    """Notices when dynamo is imported, which may be long after we were. It finds no module itself."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "torch._dynamo":
            _skip_frames()


sys.meta_path.insert(0, _DynamoWatcher)
