#include "driver/stream.h"

#include "driver/driver.h"

namespace emulator::driver {

bool Stream::is_legacy() const { return this == &context->legacy_stream; }

void Stream::submit(Action action, std::vector<TaskPtr> after) {
  if (is_capturing()) return captured.append(*context, std::move(action));

  Work& work = state().work;
  after.push_back(last);
  if (is_legacy()) {
    forbid_legacy_stream_in_capture(*context);
    for (const TaskPtr& task : work.blocking_since(last, *context)) after.push_back(task);
  } else if (is_blocking()) {
    after.push_back(context->legacy_stream.last);
  }
  last = work.add({context, std::move(action), std::move(after), is_blocking()});
}

TaskPtr Stream::end_of_work() {
  if (is_capturing()) {
    captured.capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                                 "the host cannot wait for or query a stream that is capturing");
  }
  if (is_legacy()) {
    forbid_legacy_stream_in_capture(*context);
    if (!state().work.blocking_since(last, *context).empty()) submit(nullptr);
  }
  forbid_unsafe_call_in_capture();
  return last;
}

void Stream::synchronise() {
  state().work.complete(end_of_work());
  context->device->trim_pools();
  context->require_usable();
}

Stream& find_stream(CUstream handle) {
  if (!handle) handle = null_stream_is_per_thread() ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  if (handle == CU_STREAM_LEGACY) return current_context().legacy_stream;
  if (handle == CU_STREAM_PER_THREAD) {
    Context& context = current_context();
    Stream& stream = context.per_thread_streams[std::this_thread::get_id()];
    stream.context = &context;
    return stream;
  }
  Stream& stream = state().streams[handle];
  stream.context->require_usable();
  return stream;
}

bool& null_stream_is_per_thread() {
  thread_local bool per_thread = false;
  return per_thread;
}

}  // namespace emulator::driver
