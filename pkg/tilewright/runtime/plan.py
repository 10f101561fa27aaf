"""tw.plan: choose a call's kernels now, and launch them later."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat, SupportsIndex

from tilewright.core.call import Call, OpSpec
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.errors import ShapeError
from tilewright.runtime import placement
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.eager import eager
from tilewright.runtime.launch_plan import LaunchPlan, library_for, make_plan
from tilewright.runtime.op import OPS
from tilewright.runtime.plan_cache import is_constant


@eager
class PlannedCall(Dispatcher):
    """What `tw.plan` returns: an op with its options fixed and its kernels chosen and loaded.

    Attributes:
        kernels: The names of the variants that a call launches, in order.
        workspace_bytes: The scratch memory that a call needs, and allocates unless it is given `workspace`.
    """

    def __init__(self, call: Call, device: Device, asked: OpSpec) -> None:
        super().__init__(call.op)
        self._asked = asked  # the call's own op, or the one whose `into` that is
        self._call, self._device, self._options = call, device, (*call.options.values(), call.config)
        variants = library_for(call).variants_on(device)
        self._launch_plan = make_plan(call, device.gpu)
        self.kernels, self.workspace_bytes = self._launch_plan.kernels, self._launch_plan.workspace_bytes
        for name in self.kernels:
            device.load(variants[name])

    def __repr__(self) -> str:
        return f"<plan of {self._op}: {', '.join(self.kernels) or 'nothing to launch'}>"

    def __call__(
        self,
        *arrays: ArrayLike | None,
        out: ArrayLike | None = None,
        workspace: ArrayLike | None = None,
        stream: StreamLike = None,
        **named_arrays: ArrayLike | None,
    ) -> AnyArray:
        """Runs the op on arrays with the planned layouts and device. Others raise ShapeError."""
        op = self._op
        if out is not None and op is not self._asked:
            self(*arrays, workspace=workspace, stream=stream, **named_arrays | self._asked.by_result(out))
            return tuple(out)  # type: ignore[arg-type]
        if out is not None and op.into:
            raise ShapeError(
                f"out is given, but this plan of {op} was made without it: pass it to tw.plan too"
            )
        for name in op.operands[len(arrays) :]:
            arrays += (named_arrays.pop(name, None),)
        if named_arrays or len(arrays) > len(op.operands) or not (out is None or "out" in op.returns):
            raise ShapeError(
                f"a plan of {op} takes {', '.join(op.operands)}{', out' * ('out' in op.returns)}, workspace "
                "and stream, each once; its other options were fixed by tw.plan"
            )
        return self.run(arrays, self._options, out, stream, workspace)

    def _may_remember(self, options: tuple[Any, ...]) -> bool:
        return True

    def _plan(self, call: Call, device: Device, axes: Sequence[int]) -> LaunchPlan:
        if device is not self._device:
            raise ShapeError(
                f"the arrays are on device {device.ordinal}; the plan is for {self._device.ordinal}"
            )
        for name in self._op.quantizable:
            given, planned = (one.packings.get(name, "an array") for one in (call, self._call))
            if given != planned:
                raise ShapeError(f"{name} is {given}, but the plan was made for {planned}: make another plan")
        results = [call.out] if call.out else self._call._replace(out=None).lower().results
        layouts = (*call.operands, *results)
        for layout, (name, expected, *_) in zip(layouts, self._launch_plan.slots, strict=False):
            if not (layout.serves_as(expected) if layout and expected else layout is expected):
                raise ShapeError(
                    f"{name} is {layout}, but the plan was made for {expected}: make another plan"
                )
        return self._launch_plan


def _as_it_is_now(option: Any) -> Any:
    """The caller may go on to change a list, or a number that is held in a tensor."""
    if type(option) in (list, tuple):
        return type(option)(map(_as_it_is_now, option))
    may_change = not is_constant(option) and isinstance(option, SupportsIndex | SupportsFloat)
    return copy.deepcopy(option) if may_change else option


@eager
def plan(op: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> PlannedCall:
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
    known: OpSpec = OPS[op]
    arrays, options = known.bind(*arguments, **keywords)
    if known.into and "out" in arrays:
        arrays |= known.by_result(arrays.pop("out"))
        known = known.into
    options = _as_it_is_now(options)
    ordinal = placement.common_device(known, arrays, options)
    if ordinal is None:
        from tilewright.runtime import host

        call, _ = host.check_call(known, arrays, options)
    else:
        call = placement.call_on(known, placement.borrow_all(arrays, ordinal, streams.NO_SYNC), options)
    return PlannedCall(call, get_device(ordinal or 0), OPS[op])
