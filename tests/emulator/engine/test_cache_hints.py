"""Prefetches and eviction policies, which change no result."""

import numpy as np
import pytest

from emulator.api import TensorMap
from tests.emulator.engine.kernels import assert_caught, assert_right, changed, execute
from tests.emulator.engine.test_copies import box_load, numbered

POLICY = "createpolicy.fractional.L2::evict_first.b64 d7, 1.0;"
DATA = numbered((8, 64))
MAP = TensorMap(DATA, (4, 32))
BOX = "@leader cp.async.bulk.prefetch.tensor.2d.L2.global [map, {32, 0}];"


@pytest.mark.parametrize(
    ("prefetch", "count"),
    [
        (BOX, 4 * 64),
        (changed(BOX, "{32, 0}", "{48, 7}"), 32),
        (POLICY + "@leader cp.async.bulk.prefetch.L2.global.L2::cache_hint [data], 512, d7;", 512),
        ("mad.wide.u32 d0, lane, 8, data; prefetch.global.L2 [d0];", 256),
        ("prefetch.param.tensormap [map_];", 0),
    ],
)
def test_a_prefetch_may_come_before_the_wait_and_counts_only_there(prefetch, count):
    body = f"mov.u32 r0, %ctaid.x; setp.eq.u32 p0, r0, 0; @p0 griddepcontrol.wait; {prefetch}"
    _, launch = execute(body, DATA, tensor_map=MAP, grid=2, programmatic=True)
    assert launch.bytes_prefetched_before_wait_by_block == [0, count]
    assert (launch.global_bytes_read, launch.modes) == (0, [])


@pytest.mark.parametrize(
    ("prefetch", "message"),
    [
        (changed(BOX, "{32, 0}", "{4, 0}"), "not aligned to 16 bytes"),
        (changed(changed(BOX, "2d", "1d"), "32, 0", "32"), "has rank 2, not 1"),
        ("cp.async.bulk.prefetch.L2.global [data], 24;", "not aligned to 16 bytes"),
        ("cp.async.bulk.prefetch.L2.global [data], 2048;", "past the end"),
    ],
)
def test_a_bulk_prefetch_keeps_the_rules_of_a_load(prefetch, message):
    assert_caught(prefetch, message, DATA, tensor_map=MAP)


def test_tma_takes_a_policy():
    hinted = changed(box_load((0, 0), 256), "::bytes", "::bytes.L2::cache_hint")
    body = POLICY + changed(hinted, "], [full]", "], [full], d7")
    assert_right(body, DATA[:4, :32], out=np.zeros((4, 32), DATA.dtype), tensor_map=MAP)


@pytest.mark.parametrize(
    "load",
    [
        "ld.global.nc.L1::no_allocate.L2::cache_hint.u32 r0, [d0], d7;",
        """cp.async.ca.shared.global.L2::cache_hint [slot], [d0], 4, 4, d7;
        cp.async.wait_all;
        ld.shared.u32 r0, [slot];""",
    ],
)
def test_a_thread_s_loads_take_a_policy(load):
    words = numbered(32, np.uint32)
    assert_right(f"{POLICY} mad.wide.u32 d0, lane, 4, data; {load} st.global.u32 [mine], r0;", words, words)
