"""Plans as the launcher would read them, made for any GPU and with no kernel loaded."""

import sys
import traceback
import zlib
from array import array
from typing import NamedTuple

from tilewright.core import sizes
from tilewright.runtime._launcher import ffi
from tilewright.runtime._repeat import resize
from tilewright.runtime.launch_plan import make_plan, plan_for_range
from tilewright.runtime.plan_image import PlanImage


def axes_of(call):
    layouts = [layout for layout in (*call.operands, call.out) if layout]
    return [
        *(size for one in layouts for size in one.shape),
        *(step for one in layouts for step in one.strides),
    ]


def image_of(plan):
    kernels = [ffi.cast("CUkernel", zlib.crc32(launch.cubin.encode())) for launch in plan.launches]
    return PlanImage(plan, kernels, pdl=True, repair_maps=True)


def planned_alone(call, gpu):
    """With plain integers, as tw.plan does it."""
    return bytes(image_of(make_plan(call, gpu)))


class RangePlan(NamedTuple):
    image: bytes
    program: bytes | None

    @classmethod
    def of(cls, call, gpu):
        image = image_of(plan_for_range(call, gpu, axes_of(call)))
        return cls(bytes(image), image.program())

    def bound_to(self, call):
        """None if it does not serve that call."""
        return self.program and resize(self.image, self.program, array("q", axes_of(call)).tobytes())


class _StepsWithLines(dict):
    def __init__(self, steps):
        super().__init__(steps)
        self.lines = dict.fromkeys(steps, "an axis that is not among the op's `varying`")

    def __setitem__(self, step, size):
        super().__setitem__(step, size)
        frame = next(
            frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_globals is not vars(sizes)
        )
        self.lines.setdefault(step, f"{frame.f_code.co_filename}:{frame.f_lineno}")


def where_planning_parts(first, second, gpu):
    """The line that left the first guard of one call's plan which the other call fails."""
    traced, trace = first.traced(axes_of(first))
    trace.steps = steps = _StepsWithLines(trace.steps)
    make_plan(traced, gpu, trace)
    words, axes = [word for step in steps for word in step], array("q", axes_of(second)).tobytes()
    for count, line in enumerate(steps.lines.values(), 1):
        program = array("q", [len(trace.inputs), count, 0, *words[: 3 * count]])
        if resize(b"image", program.tobytes(), axes) is None:
            return line
    return None
