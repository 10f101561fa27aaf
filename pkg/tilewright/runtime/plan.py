"""tw.plan: choose a call's kernels now, and launch them later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.core.call import Call
from tilewright.errors import ShapeError
from tilewright.runtime.arrays import placement
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.op import OPS
from tilewright.runtime.recipe import Recipe


class Plan:
    """The launches of one signature. It holds no array, and any thread or stream may use it."""

    def __init__(self, recipe: Recipe, options: tuple[Any, ...]) -> None:
        self._recipe, self._options = recipe, options
        self._op = recipe.call.op
        self._run = Dispatcher(self._op, self._match).run

    @property
    def kernels(self) -> tuple[str, ...]:
        """Variant names, in launch order."""
        return tuple(launch.kernel.name for _, launch in self._recipe.launches)

    @property
    def workspace_bytes(self) -> int:
        return self._recipe.workspace_bytes

    def __repr__(self) -> str:
        return f"<plan of {self._op}: {', '.join(self.kernels) or 'nothing to launch'}>"

    def __call__(
        self, *arrays: Any, out: Any = None, workspace: Any = None, stream: Any = None, **named_arrays: Any
    ) -> Any:
        for name in self._op.operands[len(arrays) :]:
            arrays += (named_arrays.pop(name, None),)
        if named_arrays or len(arrays) > len(self._op.operands):
            raise ShapeError(
                f"a plan of {self._op} takes {', '.join(self._op.operands)}, out, workspace and stream, "
                "each once; its other options were fixed by tw.plan"
            )
        return self._run(arrays, self._options, out, stream, workspace)

    def _match(self, call: Call, device: Device) -> Recipe:
        recipe = self._recipe
        if device is not recipe.device:
            raise ShapeError(
                f"the arrays are on device {device.ordinal}; the plan is for {recipe.device.ordinal}"
            )
        out = call.out or recipe.call._replace(out=None).lower().result
        names, planned = (*self._op.operands, "out"), (*recipe.call.operands, recipe.result)
        for name, given, expected in zip(names, (*call.operands, out), planned, strict=True):
            if not (given.serves_as(expected) if given and expected else given is expected):
                raise ShapeError(
                    f"{name} is {given}, but the plan was made for {expected}: make another plan"
                )
        return recipe


def plan(op: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Plan:
    """Chooses and loads the kernels of `op(*arguments, **keywords)`, but launches nothing.

    Every op remembers its recent calls, so repeating one is cheap without a plan. A plan moves the cost of
    the first call to a time that you pick, names the kernels, and lets you supply the workspace.

    Args:
        op: An op, such as `tw.linear`.
        *arguments: Its positional arguments. Only the arrays' shapes, strides, dtypes, alignment and device
            count.
        **keywords: Its keyword arguments. Pass `out` if the one that you will use is not dense.

    Returns:
        A plan with `.kernels` and `.workspace_bytes`. Call it with the op's arrays, by position or by name,
        and with `out`, `workspace` or `stream` if you like. It holds no array, and any thread may use it.

    Raises:
        ShapeError: `op` is not an op, or the op would raise this for these arguments.
        UnsupportedError: No kernel in this wheel takes the call.
        DriverError: There is no usable GPU, or a kernel's file is damaged.

    Example:
        >>> x, weight = tw.zeros((16, 64), "bfloat16"), tw.zeros((32, 64), "bfloat16")
        >>> plan = tw.plan(tw.linear, x, weight, activation="gelu")
        >>> plan(x, weight).shape
        (16, 32)
    """
    if not callable(op) or op not in OPS:
        raise ShapeError(f"op must be one of {', '.join(map(repr, OPS.values()))}, not {op!r}")
    known = OPS[op]
    operands, options, out = known.bind(*arguments, **keywords)
    arrays = operands if out is None else (*operands, out)
    ordinal = placement.common_device(known, arrays)
    if ordinal is None:
        from tilewright.runtime.arrays import host

        call = host.describe_call(known, operands, options, out)
    else:
        views = placement.borrow_all(known, arrays, ordinal, streams.NO_SYNC)
        call = placement.call_on(known, views, options)
    call.lower()  # a bad argument is reported even where there is no GPU
    recipe = Recipe(call, get_device(ordinal or 0))
    _ = recipe.program
    return Plan(recipe, options)
