"""Stream capture, replay, and the calls that a capture forbids."""

import ctypes
import threading

import numpy as np
import pytest
from cuda.bindings import driver as cu

from tests.emulator.driver.client import (
    POISON,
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

GLOBAL, THREAD_LOCAL, RELAXED = cu.CUstreamCaptureMode
NOT_CAPTURING, ACTIVE, INVALIDATED = cu.CUstreamCaptureStatus


def capturing(mode=GLOBAL, stream=None):
    stream = stream or new_stream()
    ok(cu.cuStreamBeginCapture(stream, mode))
    return stream


def finish(stream, flags=0):
    graph = ok(cu.cuStreamEndCapture(stream))
    executable = ok(cu.cuGraphInstantiate(graph, flags))
    ok(cu.cuGraphDestroy(graph))
    return executable


def fork(stream):
    branch = new_stream()
    ok(cu.cuStreamWaitEvent(branch, recorded_event(stream), 0))
    return branch


def test_captured_work_runs_at_each_replay_and_not_before():
    start()
    function, word = load_function(), new_word(0)
    stream = capturing()
    ok(launch(function, word, 3, stream=stream))
    executable = finish(stream)
    assert read(word, stream=stream) == [0]
    ok(cu.cuMemsetD32Async(word, 10, 1, stream))
    ok(cu.cuGraphLaunch(executable, stream))
    other = new_stream()
    ok(cu.cuGraphLaunch(executable, other))
    ok(cu.cuGraphExecDestroy(executable))
    assert read(word, stream=other) == [16]


@pytest.mark.parametrize(("ordered", "seen"), [(True, 1), (False, 0)])
def test_branches_are_ordered_only_by_their_events(ordered, seen):
    start()
    source, target = new_word(0), new_word()
    stream = capturing()
    branch = fork(stream)
    ok(cu.cuMemsetD32Async(source, 1, 1, stream))
    if ordered:
        ok(cu.cuStreamWaitEvent(branch, recorded_event(stream), 0))
    ok(cu.cuMemcpyDtoDAsync(target, source, 4, branch))
    ok(cu.cuStreamWaitEvent(stream, recorded_event(branch), 0))
    ok(cu.cuGraphLaunch(finish(stream), 0))
    assert ok(cu.cuStreamIsCapturing(branch)) == NOT_CAPTURING
    assert read(target) == [seen]


def test_a_graphs_own_memory_is_poison_at_each_launch_and_is_returned():
    start()
    result = new_word()
    before = ok(cu.cuMemGetInfo())
    stream = capturing()
    scratch = ok(cu.cuMemAllocAsync(4, stream))
    ok(cu.cuMemcpyDtoDAsync(result, scratch, 4, stream))
    ok(cu.cuMemsetD32Async(scratch, 1, 1, stream))
    ok(cu.cuMemFreeAsync(scratch, stream))
    fails(cu.cuMemFreeAsync(result, stream), "INVALID_VALUE", "only memory that it allocated")
    executable = finish(stream)
    ok(cu.cuGraphLaunch(executable, 0))
    ok(cu.cuGraphLaunch(executable, 0))
    ok(cu.cuGraphExecDestroy(executable))
    assert read(result) == [POISON]
    assert ok(cu.cuMemGetInfo()) == before


def test_memory_that_a_graph_leaves_must_be_freed_before_its_next_launch():
    start()
    stream = capturing()
    word = ok(cu.cuMemAllocAsync(4, stream))
    ok(cu.cuMemsetD32Async(word, 5, 1, stream))
    executable = finish(stream)
    ok(cu.cuGraphLaunch(executable, 0))
    fails(cu.cuGraphLaunch(executable, 0), "INVALID_VALUE", "not been freed")
    ok(cu.cuMemFreeAsync(word, 0))
    ok(cu.cuGraphLaunch(executable, 0))
    ok(cu.cuGraphExecDestroy(executable))
    assert read(word) == [5]
    ok(cu.cuMemFree(word))


UNSAFE = {
    "allocate": lambda word: cu.cuMemAlloc(4),
    "allocate in another stream": lambda word: cu.cuMemAllocAsync(4, 0),
    "free": lambda word: cu.cuMemFree(word),
    "blocking copy": lambda word: cu.cuMemcpyDtoH(np.zeros(1, np.uint32), word, 4),
    "wait for another stream": lambda word: cu.cuStreamSynchronize(new_stream()),
    "query an event": lambda word: cu.cuEventQuery(ok(cu.cuEventCreate(0))),
}


@pytest.mark.parametrize("call", UNSAFE)
def test_an_unsafe_call_invalidates_the_capture(call):
    start()
    word = new_word()
    stream = capturing()
    fails(UNSAFE[call](word), "STREAM_CAPTURE_UNSUPPORTED")
    assert ok(cu.cuStreamIsCapturing(stream)) == INVALIDATED
    fails(cu.cuMemsetD32Async(word, 0, 1, stream), "STREAM_CAPTURE_INVALIDATED")
    fails(cu.cuStreamEndCapture(stream), "STREAM_CAPTURE_INVALIDATED")
    ok(UNSAFE[call](word))


@pytest.mark.parametrize("capture_mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("thread_mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_the_three_modes(capture_mode, thread_mode):
    def allocate():
        use_device(0)
        assert ok(cu.cuThreadExchangeStreamCaptureMode(thread_mode)) == GLOBAL
        return cu.cuMemAlloc(4)

    start()
    capturing(capture_mode)
    forbidden = "STREAM_CAPTURE_UNSUPPORTED"
    fails(in_thread(allocate), forbidden if capture_mode == thread_mode == GLOBAL else "SUCCESS")
    fails(allocate(), "SUCCESS" if RELAXED in (capture_mode, thread_mode) else forbidden)


def test_what_even_a_relaxed_capture_forbids():
    start()
    earlier = recorded_event(0)
    fails(cu.cuStreamSynchronize(capturing(RELAXED)), "STREAM_CAPTURE_UNSUPPORTED")
    fails(cu.cuCtxSynchronize(), "STREAM_CAPTURE_UNSUPPORTED")
    fails(cu.cuEventQuery(recorded_event(capturing(RELAXED))), "CAPTURED_EVENT")
    fails(cu.cuStreamWaitEvent(capturing(RELAXED), earlier, 0), "STREAM_CAPTURE_ISOLATION")
    foreign = recorded_event(capturing(RELAXED))
    fails(cu.cuStreamWaitEvent(capturing(RELAXED), foreign, 0), "STREAM_CAPTURE_MERGE")


def test_the_legacy_stream_is_unusable_while_a_blocking_stream_captures():
    start()
    word = new_word()
    fails(cu.cuStreamBeginCapture(0, GLOBAL), "STREAM_CAPTURE_UNSUPPORTED")
    stream = capturing(stream=new_stream(0))
    fails(cu.cuStreamIsCapturing(0), "STREAM_CAPTURE_IMPLICIT")
    assert ok(cu.cuStreamIsCapturing(stream)) == ACTIVE
    fails(cu.cuMemsetD32Async(word, 0, 1, 0), "STREAM_CAPTURE_IMPLICIT")
    assert ok(cu.cuStreamIsCapturing(stream)) == INVALIDATED


def test_a_capture_ends_where_it_began_with_every_branch_joined():
    start()
    word = new_word()
    fails(cu.cuStreamEndCapture(new_stream()), "ILLEGAL_STATE")
    stream = capturing()
    fails(cu.cuStreamBeginCapture(stream, GLOBAL), "ILLEGAL_STATE")
    ok(cu.cuMemsetD32Async(word, 0, 1, fork(stream)))
    fails(cu.cuStreamEndCapture(stream), "STREAM_CAPTURE_UNJOINED")
    capturing(stream=stream)
    fails(in_thread(lambda: cu.cuStreamEndCapture(stream)), "STREAM_CAPTURE_WRONG_THREAD")
    fails(cu.cuStreamEndCapture(fork(capturing())), "STREAM_CAPTURE_UNMATCHED")


def test_a_capture_has_an_id_and_names_the_graph_that_it_will_end_with():
    start()
    word, first, second = new_word(), capturing(), capturing()
    for value in range(2):
        ok(cu.cuMemsetD32Async(word, value, 1, first))
    status, identity, graph, (last,), *_ = ok(cu.cuStreamGetCaptureInfo(first))
    assert status == ACTIVE
    assert int(identity) != int(ok(cu.cuStreamGetCaptureInfo(second))[1])
    fails(cu.cuGraphDestroy(graph), "ILLEGAL_STATE", "still being captured")

    assert int(ok(cu.cuStreamEndCapture(first))) == int(graph)
    assert ok(cu.cuStreamGetCaptureInfo(first))[0] == NOT_CAPTURING
    nodes, count = ok(cu.cuGraphGetNodes(graph, 3))
    assert (count, int(nodes[1]), int(nodes[2])) == (2, int(last), 0)


def test_a_user_object_lasts_until_its_graph_s_last_launch_has_ended():
    start()
    destroyed = threading.Event()
    destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: destroyed.set())
    word, stream = new_word(), capturing()
    ok(cu.cuMemsetD32Async(word, 1, 1, stream))
    fails(
        cu.cuUserObjectCreate(0, ctypes.cast(destroy, ctypes.c_void_p).value, 2, 0), "INVALID_VALUE", "flags"
    )
    kept = ok(cu.cuUserObjectCreate(0, ctypes.cast(destroy, ctypes.c_void_p).value, 2, 1))
    graph = ok(cu.cuStreamGetCaptureInfo(stream))[2]
    ok(cu.cuGraphRetainUserObject(graph, kept, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))
    ok(cu.cuUserObjectRelease(kept, 1))
    fails(cu.cuUserObjectRelease(kept, 1), "INVALID_VALUE", "and has 0")

    executable = finish(stream)
    ok(cu.cuGraphLaunch(executable, stream))
    ok(cu.cuGraphExecDestroy(executable))
    assert not destroyed.wait(0.05)
    ok(cu.cuStreamSynchronize(stream))
    assert destroyed.wait(60)
