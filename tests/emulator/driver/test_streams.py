"""Work waits until something orders it, so that a forgotten dependency gives a wrong value."""

import os

import pytest
from cuda.bindings import driver as cu

from tests.emulator.driver.client import (
    NON_BLOCKING,
    fails,
    in_thread,
    launch,
    load_function,
    new_stream,
    new_word,
    ok,
    read,
    recorded_event,
    start,
    use_device,
)


def write(word, value, stream):
    ok(cu.cuMemsetD32Async(word, value, 1, stream))


@pytest.mark.parametrize(("schedule", "seen"), [("late", 0), ("eager", 1)])
def test_an_unordered_read(schedule, seen):
    start(schedule=schedule)
    word = new_word(0)
    write(word, 1, new_stream())
    assert read(word, stream=new_stream()) == [seen]


def test_a_seed_runs_some_work_early_and_some_late():
    start(schedule=7)
    seen = set()
    for _ in range(20):
        word = new_word(0)
        write(word, 1, new_stream())
        seen.update(read(word, stream=new_stream()))
    assert seen == {0, 1}


def test_unordered_work_runs_newest_first():
    start()
    source, target = new_word(0), new_word()
    write(source, 1, new_stream())
    ok(cu.cuMemcpyDtoDAsync(target, source, 4, new_stream()))
    ok(cu.cuCtxSynchronize())
    assert read(source) + read(target) == [1, 0]


def test_a_wait_covers_the_work_before_the_record_and_no_more():
    start()
    word, writer, reader = new_word(0), new_stream(), new_stream()
    write(word, 1, writer)
    event = recorded_event(writer)
    ok(cu.cuStreamWaitEvent(reader, event, 0))
    write(word, 2, writer)
    ok(cu.cuEventRecord(event, writer))
    ok(cu.cuEventDestroy(event))
    assert read(word, stream=reader) == [1]


def test_an_event_orders_two_devices():
    start(gpus="h100,a100")
    source, writer = new_word(0), new_stream()
    write(source, 1, writer)
    event = recorded_event(writer)
    use_device(1)
    target = new_word(0)
    ok(cu.cuStreamWaitEvent(0, event, 0))
    ok(cu.cuMemcpyDtoD(target, source, 4))
    assert read(target) == [1]


@pytest.mark.parametrize(("flags", "seen"), [(0, 1), (NON_BLOCKING, 0)])
def test_the_legacy_stream_orders_itself_with_blocking_streams(flags, seen):
    start()
    first, second, stream = new_word(0), new_word(0), new_stream(flags)
    write(first, 1, 0)
    assert read(first, stream=stream) == [seen]
    write(second, 1, stream)
    ok(cu.cuStreamDestroy(stream))
    assert read(second) == [seen]


@pytest.mark.parametrize("by_default", [False, True])
def test_each_thread_has_its_own_stream(by_default):
    os.environ["CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"] = str(int(by_default))
    start()
    word, own = new_word(0), 0 if by_default else cu.CU_STREAM_PER_THREAD
    write(word, 1, own)
    assert in_thread(lambda: use_device(0) and read(word, stream=own)) == [0]
    assert read(word, stream=cu.CU_STREAM_LEGACY) == [1]


def test_polling_ends():
    start()
    word, stream = new_word(0), new_stream()
    write(word, 1, stream)
    fails(cu.cuStreamQuery(stream), "NOT_READY")
    ok(cu.cuStreamQuery(stream))
    write(word, 2, stream)
    event = recorded_event(stream)
    fails(cu.cuEventQuery(event), "NOT_READY")
    ok(cu.cuEventQuery(event))
    assert read(word) == [2]


def test_elapsed_time_needs_two_finished_timing_events():
    start()
    stream = new_stream()
    first = recorded_event(stream)
    write(new_word(), 1, stream)
    last = recorded_event(stream)
    fails(cu.cuEventElapsedTime(first, last), "NOT_READY")
    ok(cu.cuEventSynchronize(last))
    assert ok(cu.cuEventElapsedTime(first, last)) > 0
    fails(cu.cuEventElapsedTime(first, ok(cu.cuEventCreate(0))), "INVALID_HANDLE")
    untimed = ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    ok(cu.cuEventRecord(untimed, stream))
    fails(cu.cuEventElapsedTime(first, untimed), "INVALID_HANDLE")


def test_a_long_queue_runs_in_order():
    start()
    function, word = load_function(), new_word(0)
    for _ in range(5000):
        ok(launch(function, word))
    assert read(word) == [5000]


def test_stale_handles_are_errors():
    start()
    stream, event = new_stream(), ok(cu.cuEventCreate(0))
    ok(cu.cuStreamDestroy(stream))
    ok(cu.cuEventDestroy(event))
    fails(cu.cuStreamSynchronize(stream), "INVALID_HANDLE")
    fails(cu.cuEventSynchronize(event), "INVALID_HANDLE")
    fails(cu.cuStreamDestroy(0), "INVALID_HANDLE")
