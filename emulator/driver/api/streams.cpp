// Streams, and the events that order one behind another.
#include <algorithm>

#include "driver/api/versions.h"
#include "driver/driver.h"

using namespace emulator::driver;

namespace {

constexpr int kLeastPriority = 0, kGreatestPriority = -5;

Event& find_event(CUevent handle) {
  Event& event = state().events[handle];
  event.context->require_usable();
  return event;
}

// The task that an event stands for, when it is the host that asks.
TaskPtr recorded_task(const Event& event) {
  if (event.captured.capture) {
    event.captured.capture->invalidate(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
  }
  return event.task;
}

}  // namespace

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return api([&] {
    current_context();
    if (least) *least = kLeastPriority;
    if (greatest) *greatest = kGreatestPriority;
  });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return api([&] {
    require_value(stream && (flags & ~CU_STREAM_NON_BLOCKING) == 0, "a null result, or unknown flags");
    priority = std::clamp(priority, kGreatestPriority, kLeastPriority);
    *stream = state().streams.add({&current_context(), flags, priority});
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, kLeastPriority);
}

CUresult cuStreamDestroy(CUstream handle) {
  return api([&] {
    const Stream& stream = state().streams[handle];
    if (stream.is_capturing()) abandon_capture(stream.captured.capture);
    state().streams.remove(handle);
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return api([&] { deref(context) = find_stream(stream).context->handle; });
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext* context, CUgreenCtx* green_context) {
  if (green_context) *green_context = nullptr;
  return cuStreamGetCtx(stream, context);
}

CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  return api([&] { deref(flags) = find_stream(stream).flags; });
}

CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  return api([&] { deref(priority) = find_stream(stream).priority; });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return api([&] { find_stream(stream).synchronise(); });
}

CUresult cuStreamQuery(CUstream handle) {
  return api([&] {
    Stream& stream = find_stream(handle);
    require(state().work.poll(stream.end_of_work()), CUDA_ERROR_NOT_READY);
    stream.context->require_usable();
  });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent event_handle, unsigned flags) {
  return api([&] {
    require(flags != CU_EVENT_WAIT_EXTERNAL, CUDA_ERROR_NOT_SUPPORTED, "external events are not emulated");
    require_value(flags == CU_EVENT_WAIT_DEFAULT, "unknown flags");
    Stream& stream = find_stream(stream_handle);
    const Event& event = find_event(event_handle);
    if (event.captured.capture) return join_capture(stream, event.captured);
    if (!event.task) return;
    if (stream.is_capturing()) {
      stream.captured.capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                                          "a capturing stream cannot wait for work outside its capture");
    }
    stream.submit(nullptr, {event.task});
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return api([&] {
    constexpr unsigned kFlags = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS;
    require_value(event && (flags & ~kFlags) == 0, "a null result, or unknown flags");
    require_value(!(flags & CU_EVENT_INTERPROCESS) || (flags & CU_EVENT_DISABLE_TIMING),
                  "an interprocess event must disable timing");
    *event = state().events.add({&current_context(), flags});
  });
}

CUresult cuEventDestroy(CUevent event) {
  return api([&] { state().events.remove(event); });
}

CUresult cuEventRecord(CUevent event_handle, CUstream stream_handle) {
  return api([&] {
    Stream& stream = find_stream(stream_handle);
    Event& event = find_event(event_handle);
    require(event.context == stream.context, CUDA_ERROR_INVALID_HANDLE,
            "the event and the stream belong to different contexts");
    if (stream.is_capturing()) {
      stream.captured.capture->require_valid();
    } else {
      stream.submit(nullptr);
    }
    event.task = stream.last;
    event.captured = stream.captured;
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return api([&] {
    const Event& event = find_event(handle);
    const TaskPtr task = recorded_task(event);
    forbid_unsafe_call_in_capture();
    state().work.complete(task);
    event.context->device->trim_pools();
    event.context->require_usable();
  });
}

CUresult cuEventQuery(CUevent handle) {
  return api([&] {
    const Event& event = find_event(handle);
    const TaskPtr task = recorded_task(event);
    forbid_unsafe_call_in_capture();
    require(state().work.poll(task), CUDA_ERROR_NOT_READY);
    event.context->require_usable();
  });
}

// The time that the emulator took, which says nothing of a GPU's.
CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return api([&] {
    const auto timed_task = [](CUevent handle) {
      const Event& event = find_event(handle);
      require(recorded_task(event) && !(event.flags & CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE,
              "the event was never recorded, or was created without timing");
      return event.task;
    };
    const TaskPtr first = timed_task(start), last = timed_task(end);
    require(first->done && last->done, CUDA_ERROR_NOT_READY);
    deref(milliseconds) =
        std::chrono::duration<float, std::milli>(last->finished_at - first->finished_at).count();
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
