"""Primary contexts, each thread's stack, and what a context keeps to itself."""

from cuda.bindings import driver as cu

from tests.emulator.driver.client import (
    fails,
    in_thread,
    launch,
    load_function,
    new_stream,
    new_word,
    ok,
    read,
    start,
    use_device,
)


def current():
    return int(ok(cu.cuCtxGetCurrent()))


def test_a_new_thread_has_no_context():
    context = start()
    stream = new_stream()
    assert in_thread(current) == 0
    fails(in_thread(lambda: cu.cuMemAlloc(4)), "INVALID_CONTEXT")
    fails(in_thread(lambda: cu.cuStreamGetCtx(0)), "INVALID_CONTEXT")
    assert int(ok(in_thread(lambda: cu.cuStreamGetCtx(stream)))) == int(context)


def test_push_pop_and_set():
    first = start(gpus="h100,a100")
    second = ok(cu.cuDevicePrimaryCtxRetain(1))
    assert current() == int(first)
    ok(cu.cuCtxPushCurrent(second))
    assert int(ok(cu.cuCtxGetDevice())) == 1
    assert int(ok(cu.cuCtxPopCurrent())) == int(second)
    ok(cu.cuCtxSetCurrent(second))
    assert int(ok(cu.cuCtxPopCurrent())) == int(second)
    assert current() == 0
    fails(cu.cuCtxPopCurrent(), "INVALID_CONTEXT")


def test_the_last_release_resets_the_primary_context():
    context = start()
    assert int(ok(cu.cuDevicePrimaryCtxRetain(0))) == int(context)
    word, stream = new_word(7), new_stream()
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert read(word) == [7]
    ok(cu.cuDevicePrimaryCtxRelease(0))
    fails(cu.cuMemAlloc(4), "CONTEXT_IS_DESTROYED")
    fails(cu.cuDevicePrimaryCtxRelease(0), "INVALID_CONTEXT")
    use_device(0)
    fails(cu.cuMemFree(word), "INVALID_VALUE")
    fails(cu.cuStreamSynchronize(stream), "INVALID_HANDLE")


def test_a_created_context_is_pushed_and_popped():
    primary = start()
    created = ok(cu.cuCtxCreate(0, 0))
    assert current() == int(created) != int(primary)
    ok(cu.cuCtxDestroy(created))
    assert current() == int(primary)
    fails(cu.cuCtxDestroy(primary), "INVALID_CONTEXT")


def test_a_fault_sticks_to_its_context_until_a_reset():
    start(gpus="h100,h100")
    ok(launch(load_function(), word=1024))
    fails(cu.cuCtxSynchronize(), "ILLEGAL_ADDRESS")
    fails(cu.cuMemAlloc(4), "ILLEGAL_ADDRESS")
    use_device(1)
    assert read(new_word(1)) == [1]
    ok(cu.cuDevicePrimaryCtxReset(0))
    use_device(0)
    assert read(new_word(2)) == [2]


def test_a_kernel_cannot_reach_another_devices_memory():
    start(gpus="h100,h100")
    word = new_word(0)
    use_device(1)
    ok(launch(load_function(), word))
    fails(cu.cuCtxSynchronize(), "ILLEGAL_ADDRESS", "add")


def test_functions_and_events_belong_to_their_context():
    start(gpus="h100,h100")
    function, event, stream = load_function(), ok(cu.cuEventCreate(0)), new_stream()
    use_device(1)
    fails(launch(function), "INVALID_HANDLE", "another context")
    fails(launch(function, stream=stream), "INVALID_HANDLE", "current")
    fails(cu.cuEventRecord(event, 0), "INVALID_HANDLE", "different contexts")
