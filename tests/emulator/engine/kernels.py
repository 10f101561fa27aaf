"""Small PTX kernels for the engine's tests, and ways to run them and their wrong twins."""

import re

import numpy as np
import pytest

from emulator.api import SCHEDULES, Fault, run

# `out` and `data` point to global memory and `tile` to dynamic shared memory. `leader` is thread 0.
# `mine` points to the thread's own word of `out`, and `slot` to its word of `tile`.
_KERNEL = """
.version 8.8
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
.visible .entry test(.param .u64 out_, .param .u64 data_{parameters})
{{
.reg .pred p<8>, leader;
.reg .b16 h<8>;
.reg .b32 r<160>, thread, lane, warp, tile, slot;
.reg .b64 d<8>, out, data, mine;
ld.param.u64 out, [out_];
ld.param.u64 data, [data_];
mov.u32 thread, %tid.x;
and.b32 lane, thread, 31;
shr.u32 warp, thread, 5;
setp.eq.u32 leader, thread, 0;
mov.u32 tile, dynamic;
mad.lo.u32 slot, thread, 4, tile;
mad.wide.u32 mine, thread, 4, out;
{body}
}}
"""
SHARED_BYTES = 16384


def kernel(body, target="sm_90a", takes_map=False):
    if takes_map:
        body = ".reg .b64 map;\nmov.b64 map, map_;\ncvta.param.u64 map, map;\n" + body
    parameters = ", .param .align 64 .b8 map_[128]" if takes_map else ""
    return _KERNEL.format(target=target, parameters=parameters, body=body)


def execute(body, data=None, *, out=None, tensor_map=None, target="sm_90a", **launch):
    """Runs `body`. Returns `out`, by default a word for each thread of a block, and the Launch."""
    out = np.zeros(launch.get("block", 32), np.uint32) if out is None else out.copy()
    data = np.zeros(4, np.uint32) if data is None else data
    maps = [tensor_map] if tensor_map else []
    launch.setdefault("shared_bytes", SHARED_BYTES)
    return out, run(kernel(body, target, bool(maps)), out, data, *maps, **launch)


def wait(barrier, parity):
    attempt = f"mbarrier.try_wait.parity.shared.b64 done, {barrier}, {parity};"
    return f"{{ .reg .pred done; retry: {attempt} @!done bra retry; }}"


def registers(first, count):
    return "{" + ", ".join(f"r{index}" for index in range(first, first + count)) + "}"


def changed(body, old, new=""):
    """`body` with its one `old` replaced."""
    assert body.count(old) == 1, f"{old!r} occurs {body.count(old)} times"
    return body.replace(old, new)


def fault_of(body, *arguments, **launch):
    with pytest.raises(Fault) as caught:
        execute(body, *arguments, **launch)
    return caught.value


def assert_right(body, expected, *arguments, **launch):
    for schedule in SCHEDULES:
        out, _ = execute(body, *arguments, schedule=schedule, **launch)
        np.testing.assert_array_equal(out, expected, err_msg=f"schedule {schedule}")


def assert_caught(body, message, *arguments, schedules=SCHEDULES, **launch):
    """Every schedule must fail, with a cause that matches the pattern `message`."""
    for schedule in schedules:
        cause = fault_of(body, *arguments, schedule=schedule, **launch).cause
        assert re.search(message, cause), f"schedule {schedule}: {cause}"
