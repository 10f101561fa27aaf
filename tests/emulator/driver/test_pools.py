"""What a memory pool keeps, and when it gives it back."""

import pytest
from cuda.bindings import driver as cu

from tests.emulator.driver.client import POISON, fails, new_stream, ok, read, recorded_event, start

MIB, GIB = 1 << 20, 1 << 30
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def attribute(name):
    return getattr(cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")


def get(pool, name):
    return int(ok(cu.cuMemPoolGetAttribute(pool, attribute(name))))


def put(pool, name, value):
    return cu.cuMemPoolSetAttribute(pool, attribute(name), cu.cuuint64_t(value))


def properties(max_bytes=0):
    wanted = cu.CUmemPoolProps()
    wanted.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    wanted.maxSize = max_bytes
    return wanted


def new_pool(threshold, max_bytes=0):
    pool = ok(cu.cuMemPoolCreate(properties(max_bytes)))
    ok(put(pool, "RELEASE_THRESHOLD", threshold))
    return pool


def use(pool, nbytes, stream=0):
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocFromPoolAsync(nbytes, pool, stream)), stream))


def taken_bytes():
    free, total = ok(cu.cuMemGetInfo())
    return total - free


@pytest.mark.parametrize("wait", ["stream", "event", "context"])
def test_a_wait_gives_back_what_exceeds_the_threshold(wait):
    start()
    stream, default, own = new_stream(), ok(cu.cuDeviceGetDefaultMemPool(0)), new_pool(3 * MIB)
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(MIB, stream)), stream))
    for _ in range(3):
        use(own, 8 * MIB, stream)
    assert [get(pool, "RESERVED_MEM_CURRENT") for pool in (default, own)] == [MIB, 8 * MIB]

    match wait:
        case "stream":
            ok(cu.cuStreamSynchronize(stream))
        case "event":
            ok(cu.cuEventSynchronize(recorded_event(stream)))
        case "context":
            ok(cu.cuCtxSynchronize())
    assert [get(pool, "RESERVED_MEM_CURRENT") for pool in (default, own)] == [0, 3 * MIB]
    assert taken_bytes() == 3 * MIB


def test_trimming_keeps_what_is_in_use_or_not_yet_freed_in_its_stream():
    start()
    pool = new_pool(GIB)
    ok(cu.cuMemAllocFromPoolAsync(MIB, pool, 0))
    use(pool, 2 * MIB)
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert (get(pool, "USED_MEM_CURRENT"), get(pool, "RESERVED_MEM_CURRENT")) == (MIB, 3 * MIB)
    ok(cu.cuCtxSynchronize())
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert get(pool, "RESERVED_MEM_CURRENT") == MIB

    for name in ("USED_MEM_HIGH", "RESERVED_MEM_HIGH"):
        assert get(pool, name) == 3 * MIB
        fails(put(pool, name, 1), "INVALID_VALUE", "only be reset")
        ok(put(pool, name, 0))
        assert get(pool, name) == MIB


def test_an_allocation_outlives_its_pool():
    start()
    pool = new_pool(GIB)
    address = ok(cu.cuMemAllocFromPoolAsync(4, pool, 0))
    ok(cu.cuMemPoolDestroy(pool))
    fails(cu.cuMemAllocFromPoolAsync(4, pool, 0), "INVALID_VALUE", "not a live memory pool")
    assert read(address) == [POISON]
    ok(cu.cuMemFreeAsync(address, 0))
    ok(cu.cuCtxSynchronize())
    assert taken_bytes() == 0
    fails(cu.cuMemPoolDestroy(ok(cu.cuDeviceGetDefaultMemPool(0))), "INVALID_VALUE", "default pool")


def test_idle_memory_serves_others_when_the_device_is_full():
    start()
    pool = new_pool(2**64 - 1, max_bytes=70 * GIB)
    use(pool, 60 * GIB)
    fails(cu.cuMemAllocFromPoolAsync(71 * GIB, pool, 0), "OUT_OF_MEMORY")
    ok(cu.cuMemAlloc(60 * GIB))
    fails(cu.cuMemAllocFromPoolAsync(60 * GIB, pool, 0), "OUT_OF_MEMORY")
    assert get(pool, "RESERVED_MEM_CURRENT") == 0


def test_a_graph_takes_nothing_from_the_pool_and_a_capture_forbids_a_new_one():
    start()
    pool, stream = new_pool(GIB), new_stream()
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    use(pool, MIB, stream)
    assert get(pool, "RESERVED_MEM_HIGH") == 0
    fails(cu.cuMemPoolCreate(properties()), "STREAM_CAPTURE_UNSUPPORTED")
